//! Who may come in: the token, and checks of `Host` and `Origin` that keep other sites' pages out.

use std::{net::IpAddr, num::NonZeroU32};

use anyhow::{Context, Result};
use axum::{
    extract::{Query, Request},
    http::{HeaderMap, HeaderValue, Uri, header},
    middleware::Next,
    response::Response,
};
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use serde::Deserialize;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use vramscope_protocol::{problem::Problem, text::clip};

use super::{State, error::Reply};

/// The page loads nothing from elsewhere, and no other site may frame its buttons.
const POLICY: &str = "default-src 'self'; script-src 'self' 'wasm-unsafe-eval'; style-src 'self' 'unsafe-inline'; \
                      base-uri 'none'; frame-ancestors 'self'";

/// Requests a second, and at once. Hundreds of pages that reconnect together stay below it.
const RATE: Quota = Quota::per_second(NonZeroU32::new(200).unwrap()).allow_burst(NonZeroU32::new(1000).unwrap());

/// What the request's token allows.
#[derive(Clone, Copy, PartialEq)]
pub enum Right {
    /// No actions, and nothing that has variables' names in it.
    Look,
    Act,
}

impl Right {
    pub fn require_full(self, to: &str) -> Result<(), Problem> {
        if self != Self::Act {
            return Err(Problem::forbidden(format!(
                "This token is look-only. You need the server's full token to {to}."
            )));
        }
        Ok(())
    }
}

/// VRAMSCOPE_LOOK_TOKEN, or else one that follows from the full token and does not give it away.
pub fn look_only_token(token: &str) -> String {
    let given = std::env::var("VRAMSCOPE_LOOK_TOKEN").ok().map(|given| given.trim().to_owned());
    given
        .filter(|given| !given.is_empty())
        .unwrap_or_else(|| hex::encode(&Sha256::digest(format!("look {token}"))[..16]))
}

pub struct Access {
    token: String,
    look_only_token: String,
    /// One for each token, so that those who only look cannot crowd out those who act.
    rates: [DefaultDirectRateLimiter; 2],
    /// Names that `--allow-host` gave. A page there may be a proxy's, with another `Host` than its `Origin`.
    proxies: Vec<String>,
    /// Set when the server listens beyond loopback: the names of this machine.
    own_names: Option<[String; 2]>,
}

/// The lower-case host of a URL, or of a name with or without a port.
fn host_of(text: &str) -> Option<String> {
    let uri: Uri = text.trim().parse().ok()?;
    let authority = uri.authority().filter(|authority| !authority.as_str().contains('@'))?;
    Some(authority.host().trim_matches(['[', ']']).to_lowercase())
}

impl Access {
    pub fn new(token: String, listening: IpAddr, given_host: &str, proxies: &[String]) -> Result<Self> {
        let parse = |name: &String| {
            host_of(name)
                .with_context(|| format!("--allow-host {name:?} is not a host name. Write it as gpu1.example.org."))
        };
        let machine = vramscope_system::host_name().to_lowercase();
        let own_names = (!listening.is_loopback()).then(|| [machine, given_host.to_lowercase()]);
        Ok(Self {
            look_only_token: look_only_token(&token),
            rates: [RATE; 2].map(RateLimiter::direct),
            token,
            proxies: proxies.iter().map(parse).collect::<Result<_>>()?,
            own_names,
        })
    }

    /// Any port will do, since a tunnel changes it. A name could be rebound to this machine by its owner, and an
    /// address cannot.
    fn knows(&self, host: &str) -> bool {
        let Some(name) = host_of(host) else { return false };
        match name.parse::<IpAddr>() {
            _ if self.proxies.contains(&name) => true,
            Ok(address) => address.is_loopback() || self.own_names.is_some(),
            Err(_) => name == "localhost" || self.own_names.iter().flatten().any(|own| *own == name),
        }
    }

    fn is_own_origin(&self, origin: &str, host: &str) -> bool {
        let is_same = origin.split_once("://").is_some_and(|(_, site)| site.eq_ignore_ascii_case(host));
        is_same || host_of(origin).is_some_and(|name| self.proxies.contains(&name))
    }

    fn check_site(&self, headers: &HeaderMap) -> Result<(), Problem> {
        let text = |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
        let refuse = |what: &str, value: &str| {
            let value = clip(value, 100);
            Err(Problem::forbidden(format!(
                "The {what} {value:?} is not allowed. To allow it, start the server with --allow-host NAME."
            )))
        };
        let host = text(header::HOST).unwrap_or_default();
        match text(header::ORIGIN) {
            _ if !self.knows(&host) => refuse("Host", &host),
            Some(origin) if !self.is_own_origin(&origin, &host) => refuse("Origin", &origin),
            _ => Ok(()),
        }
    }

    fn check_token(&self, headers: &HeaderMap, uri: &Uri) -> Result<Right, Problem> {
        let header = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let bearer = header
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .map(|(_, token)| token.trim().to_owned());
        // A browser cannot set a header on a WebSocket.
        let in_query = || Query::<InQuery>::try_from_uri(uri).ok().filter(|_| uri.path().ends_with("/stream"));
        let fault = match bearer.or_else(|| in_query().map(|query| query.0.token)) {
            Some(given) if given.as_bytes().ct_eq(self.look_only_token.as_bytes()).into() => return Ok(Right::Look),
            Some(given) if given.as_bytes().ct_eq(self.token.as_bytes()).into() => return Ok(Right::Act),
            Some(_) => "That token is wrong",
            None => "This request needs a token",
        };
        let detail =
            format!("{fault}. Send `Authorization: Bearer TOKEN`, with the token that `vramscope serve` printed.");
        Err(Problem::new(401, "No valid token", detail))
    }
}

#[derive(Deserialize)]
struct InQuery {
    token: String,
}

pub async fn require_own_site(app: State, request: Request, next: Next) -> Reply<Response> {
    app.access.check_site(request.headers())?;
    let mut response = next.run(request).await;
    response.headers_mut().extend([
        (header::CONTENT_SECURITY_POLICY, HeaderValue::from_static(POLICY)),
        (header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff")),
        (header::CACHE_CONTROL, HeaderValue::from_static("no-cache")),
    ]);
    Ok(response)
}

pub async fn require_token(app: State, mut request: Request, next: Next) -> Reply<Response> {
    let right = app.access.check_token(request.headers(), request.uri())?;
    let too_often = |_| Problem::busy("This token has sent over 200 requests a second. Slow down, or use the stream.");
    app.access.rates[right as usize].check().map_err(too_often)?;
    if !request.method().is_safe() {
        right.require_full("act")?;
    }
    request.extensions_mut().insert(right);
    Ok(next.run(request).await)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_beyond_loopback_need_a_flag() {
        let proxies = ["https://Hub.example.org/gpu/".into()];
        let local = Access::new("t".into(), [127, 0, 0, 1].into(), "127.0.0.1", &proxies).unwrap();
        let open = Access::new("t".into(), [0, 0, 0, 0].into(), "0.0.0.0", &[]).unwrap();
        for (host, by_local, by_open) in [
            ("LOCALHOST:9000", true, true),
            ("[::1]:80", true, true),
            ("192.0.2.7:8642", false, true),
            ("hub.example.org", true, false),
            ("localhost.example.org", false, false),
            ("example.org@localhost", false, false),
            ("", false, false),
        ] {
            assert_eq!((local.knows(host), open.knows(host)), (by_local, by_open), "{host}");
        }
        assert!(local.is_own_origin("https://hub.example.org", "127.0.0.1:8642"));
        assert!(!local.is_own_origin("http://localhost:8888", "localhost:8642"));
        assert!(!local.is_own_origin("null", "localhost:8642"));
    }
}
