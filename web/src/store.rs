//! The state that every view shares.

use std::time::Duration;

use leptos::{ev, prelude::*};
use vramscope_analysis::stream::{host_state::HostState, playback::Playback};
use vramscope_protocol::{Time, process_id::ProcessId};
use wasm_bindgen::JsValue;
use web_sys::{HtmlElement, Url};

use crate::route::{self, Route};

/// How often the charts move on while no record comes.
pub const TICK: Duration = Duration::from_millis(200);
const TOKEN_KEY: &str = "vramscope-token";
/// It is kept apart, so that opening its link takes nothing from a browser that has the full one.
const LOOK_TOKEN_KEY: &str = "vramscope-look-token";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Connection {
    Loading,
    Live,
    Replay,
    Disconnected,
    /// The token is missing or wrong.
    Locked,
}

#[derive(Clone, Copy)]
pub struct Store {
    pub host_state: RwSignal<HostState>,
    /// On the server's clock, or the recording's.
    pub now: RwSignal<Time>,
    pub connection: RwSignal<Connection>,
    pub route: RwSignal<Route>,
    pub token: RwSignal<String>,
    /// The dashboard's address. The API is beside it.
    pub base: StoredValue<String>,
    /// It is a guest in JupyterLab's page, whose address and title are not its own.
    pub is_sidebar: bool,
    pub player: Player,
    /// The interface's width and the screen's density. Canvases are drawn again when it changes.
    pub screen: RwSignal<(f64, f64)>,
}

pub fn store() -> Store {
    expect_context()
}

pub fn remembered(key: &str) -> Option<String> {
    window().local_storage().ok()??.get_item(key).ok()?
}

pub fn remember(key: &str, value: &str) {
    let _ = window().local_storage().ok().flatten().map(|storage| storage.set_item(key, value));
}

/// What only this tab remembers, also after a reload.
pub fn tab_storage() -> Option<web_sys::Storage> {
    window().session_storage().ok()?
}

/// Sets a signal only to a new value, so that nothing is drawn again for the same one.
pub fn change<T: PartialEq + Send + Sync + 'static>(signal: RwSignal<T>, value: T) {
    signal.maybe_update(|old| {
        let is_new = *old != value;
        if is_new {
            *old = value;
        }
        is_new
    });
}

impl Store {
    /// The store of the interface that is mounted in `element`, which its views then find by `store()`.
    pub fn new(element: HtmlElement, base: String, is_sidebar: bool) -> Self {
        let store = Self {
            host_state: RwSignal::default(),
            now: RwSignal::default(),
            connection: RwSignal::new(Connection::Loading),
            route: RwSignal::default(),
            token: RwSignal::default(),
            base: StoredValue::new(base),
            is_sidebar,
            player: Player::default(),
            screen: RwSignal::default(),
        };
        let measure = move || change(store.screen, (element.client_width().into(), window().device_pixel_ratio()));
        measure();
        set_interval(measure, TICK);
        provide_context(store);
        store
    }

    /// Keeps the route in the page's address, and takes the token from there.
    pub fn follow_address(self) {
        self.token.set(remembered(TOKEN_KEY).or_else(|| remembered(LOOK_TOKEN_KEY)).unwrap_or_default());
        let last_seen = StoredValue::new(None);
        let reconcile = move || self.reconcile_address(last_seen);
        reconcile();
        window_event_listener(ev::hashchange, move |_| reconcile());
        // A browser limits how often the address may change, and a drag changes the route at every frame.
        set_interval(reconcile, 2 * TICK);
    }

    /// The address of a route.
    pub fn url(self, path: &str) -> String {
        Url::new_with_base(&format!("api/v1/{path}"), &self.base.read_value()).map(|url| url.href()).unwrap_or_default()
    }

    /// An address that has changed sets the route, and otherwise the route sets the address. A click changes it some
    /// time before `hashchange` says so, and writing in between would undo the click.
    fn reconcile_address(self, last_seen: StoredValue<Option<String>>) {
        let shown = || window().location().hash().unwrap_or_default();
        if last_seen.get_value() != Some(shown()) {
            if let Some(token) = route::token_in(&shown()) {
                self.sign_in(&token);
            }
            change(self.route, Route::of_href(&shown()));
        }
        // This also takes the token out, so that a copied link does not carry it.
        let href = self.route.read_untracked().href();
        if href.trim_start_matches('#') != shown().trim_start_matches('#') {
            let _ =
                window().history().and_then(|history| history.replace_state_with_url(&JsValue::NULL, "", Some(&href)));
        }
        last_seen.set_value(Some(shown()));
    }

    /// Takes a token, or the whole link that `vramscope serve` printed. Another server may have the port by now, so
    /// all that the last one said is forgotten.
    pub fn sign_in(self, typed: &str) {
        self.connection.set(Connection::Loading);
        self.host_state.set(HostState::default());
        let from_link = typed.split_once("#token=").and_then(|(_, token)| js_sys::decode_uri_component(token).ok());
        self.token.set(from_link.map_or(typed.into(), String::from).trim().to_owned());
    }

    /// Call it once the server has taken the token. Jupyter's own token is not this page's to keep.
    pub fn remember_token(self, is_look_only: bool) {
        let token = self.token.read_untracked();
        if !self.is_sidebar && !token.is_empty() {
            remember(if is_look_only { LOOK_TOKEN_KEY } else { TOKEN_KEY }, &token);
        }
    }

    /// After the remembered token was refused, the one that only looks may still be good. False if there is none to try.
    pub fn try_look_token(self) -> bool {
        let current = self.token.get_untracked();
        let was_remembered = !self.is_sidebar && remembered(TOKEN_KEY).as_ref() == Some(&current);
        let other = remembered(LOOK_TOKEN_KEY).filter(|other| was_remembered && *other != current);
        other.map(|other| self.token.set(other)).is_some()
    }

    /// Goes to a view, so that Back returns to this one.
    pub fn go_to(self, route: Route) {
        let _ = window().location().set_hash(&route.href());
        change(self.route, route);
    }

    /// Shows a view in place of this one. The address changes at once, or a link to this view would not differ from it.
    pub fn redirect(self, route: Route) {
        let _ = window().location().replace(&route.href());
        change(self.route, route);
    }

    /// Whether the server would refuse an action, or cannot be asked.
    pub fn is_blocked(self) -> bool {
        let connection = self.connection.get();
        connection == Connection::Disconnected
            || (connection == Connection::Live && self.host_state.read().hello.read_only)
    }

    pub fn href(self, process: Option<ProcessId>) -> String {
        self.route.read().to(process).href()
    }
}

/// The state of a replay. `replay` moves it.
#[derive(Clone, Copy, Default)]
pub struct Player {
    pub playback: StoredValue<Playback>,
    /// The recording's first and last moment.
    pub range: RwSignal<(Time, Time)>,
    pub is_playing: RwSignal<bool>,
    /// Why the demo is shown, and not this machine.
    pub notice: RwSignal<Option<String>>,
}
