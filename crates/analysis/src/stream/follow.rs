//! Follows a server's record stream, and reconnects whenever it is lost.

use std::time::Duration;

use vramscope_protocol::record::{Hello, Record};

const RETRY_PERIOD: Duration = Duration::from_secs(1);
/// The server sends something every second. After this much silence, a tunnel has probably died without closing.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(10);

/// How a viewer reaches the server, and how it waits.
pub trait Transport {
    type Socket;

    fn connect(&self) -> impl Future<Output = Option<Self::Socket>>;
    /// The next message's text.
    fn receive(
        &self,
        socket: &mut Self::Socket,
        timeout: Option<Duration>,
    ) -> impl Future<Output = Result<String, Interruption>>;
    /// Asked after a connection has closed, since a WebSocket does not tell why it was refused.
    fn is_token_refused(&self) -> impl Future<Output = bool>;
    fn sleep(&self, duration: Duration) -> impl Future<Output = ()>;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Interruption {
    Closed,
    TimedOut,
}

#[derive(Debug, PartialEq)]
pub enum StreamUpdate {
    /// A live stream has begun. It comes with its first record, so that a view is never drawn empty in between.
    Connected {
        hello: Box<Hello>,
        first: Record,
    },
    Record(Record),
    /// A whole recording, with its `Hello`. No update follows it.
    Recording(Vec<Record>),
    Unreachable,
    TokenRefused,
}

/// Returns only when a recording has come whole.
pub async fn follow(transport: &impl Transport, mut on_update: impl FnMut(StreamUpdate)) {
    loop {
        match read_stream(transport, &mut on_update).await {
            Ok(recording) => return on_update(StreamUpdate::Recording(recording)),
            // A question about the token would hang in the same dead tunnel.
            Err(Interruption::TimedOut) => on_update(StreamUpdate::Unreachable),
            Err(Interruption::Closed) => {
                let is_refused = transport.is_token_refused().await;
                on_update(if is_refused { StreamUpdate::TokenRefused } else { StreamUpdate::Unreachable });
                transport.sleep(RETRY_PERIOD).await;
            }
        }
    }
}

/// Passes a live stream on until it is interrupted, or returns a recording.
async fn read_stream(
    transport: &impl Transport,
    on_update: &mut impl FnMut(StreamUpdate),
) -> Result<Vec<Record>, Interruption> {
    let mut socket = transport.connect().await.ok_or(Interruption::Closed)?;
    let mut next = async |timeout| {
        let text = transport.receive(&mut socket, timeout).await?;
        Ok(serde_json::from_str(&text).unwrap_or(Record::Other))
    };
    let Record::Hello(hello) = next(None).await? else { return Err(Interruption::Closed) };
    if hello.recording.is_some() {
        let mut records = vec![Record::Hello(hello)];
        loop {
            match next(None).await? {
                Record::End => return Ok(records),
                record => records.push(record),
            }
        }
    }
    on_update(StreamUpdate::Connected { hello: hello.into(), first: next(None).await? });
    loop {
        on_update(StreamUpdate::Record(next(Some(SILENCE_TIMEOUT)).await?));
    }
}

#[cfg(test)]
mod tests {
    use std::{
        cell::RefCell,
        collections::VecDeque,
        pin::pin,
        task::{Context, Waker},
    };

    use super::*;

    type Messages = VecDeque<Result<&'static str, Interruption>>;

    /// Gives each connection the next list of messages, and notes what else it was asked.
    struct Scripted {
        connections: RefCell<VecDeque<Option<Messages>>>,
        calls: RefCell<Vec<&'static str>>,
    }

    impl Transport for Scripted {
        type Socket = Messages;

        async fn connect(&self) -> Option<Messages> {
            self.connections.borrow_mut().pop_front().unwrap()
        }

        async fn receive(&self, socket: &mut Messages, timeout: Option<Duration>) -> Result<String, Interruption> {
            let message = socket.pop_front().unwrap_or(Err(Interruption::Closed));
            assert!(message != Err(Interruption::TimedOut) || timeout.is_some());
            message.map(Into::into)
        }

        async fn is_token_refused(&self) -> bool {
            self.calls.borrow_mut().push("token");
            self.calls.borrow().len() == 1
        }

        async fn sleep(&self, _: Duration) {
            self.calls.borrow_mut().push("sleep");
        }
    }

    #[test]
    fn it_reconnects_after_a_refusal_a_silence_and_half_a_recording() {
        let live = Ok(r#"{"type":"hello"}"#);
        let recorded = Ok(r#"{"type":"hello","recording":"r"}"#);
        let (dropped, end) = (Ok(r#"{"type":"dropped","count":1}"#), Ok(r#"{"type":"end"}"#));
        let connections = [
            None,
            Some([live, dropped, Ok("not a record"), Err(Interruption::TimedOut)].into()),
            Some([recorded, dropped].into()),
            Some([recorded, dropped, end].into()),
        ];
        let transport = Scripted { connections: RefCell::new(connections.into()), calls: RefCell::default() };
        let mut updates = Vec::new();
        assert!(
            pin!(follow(&transport, |update| updates.push(update)))
                .poll(&mut Context::from_waker(Waker::noop()))
                .is_ready()
        );
        let hello = Hello { recording: Some("r".into()), ..Hello::default() };
        let expected = [
            StreamUpdate::TokenRefused,
            StreamUpdate::Connected { hello: Box::default(), first: Record::Dropped { count: 1 } },
            StreamUpdate::Record(Record::Other),
            StreamUpdate::Unreachable,
            StreamUpdate::Unreachable,
            StreamUpdate::Recording(vec![Record::Hello(hello), Record::Dropped { count: 1 }]),
        ];
        assert_eq!(updates, expected);
        assert_eq!(*transport.calls.borrow(), ["token", "sleep", "token", "sleep"]);
    }
}
