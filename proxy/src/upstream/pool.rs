//! Connections that are kept for the next call.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use dashmap::DashMap;
use http::{Request, Response};
use http_body::{Frame, SizeHint};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use veda_policies::{Endpoint, Scheme};

use super::{Body, Route};
use crate::lock;

#[derive(Default)]
pub(super) struct Pool(DashMap<Origin, Arc<Slot>, foldhash::fast::RandomState>);

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Origin {
    pub(super) scheme: Scheme,
    pub(super) endpoint: Endpoint,
    pub(super) offers_h2: bool,
}

/// One origin's connections.
#[derive(Default)]
pub(super) struct Slot {
    idle: Mutex<Vec<Idle>>,
    dialling: tokio::sync::Mutex<()>,
    declined_h2: AtomicBool,
}

struct Idle {
    sender: Sender,
    peer: Option<SocketAddr>,
    since: Instant,
}

pub(super) enum Sender {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

pub(super) struct Connection {
    sender: Sender,
    peer: Option<SocketAddr>,
    slot: Arc<Slot>,
}

impl Pool {
    pub(super) fn slot(&self, origin: &Origin) -> Arc<Slot> {
        Arc::clone(&self.0.entry(origin.clone()).or_default())
    }

    /// The connection used last, among those whose address this call was cleared for.
    pub(super) fn take(&self, origin: &Origin, route: &Route) -> Option<Connection> {
        let slot = Arc::clone(&*self.0.get(origin)?);
        let mut idle = lock(&slot.idle);
        let position = idle.iter().rposition(|idle| idle.sender.is_ready() && route.leads_to(idle.peer))?;
        let (sender, peer) = match idle.get_mut(position)? {
            Idle { sender: Sender::Http2(shared), peer, since } => {
                *since = Instant::now();
                (Sender::Http2(shared.clone()), *peer)
            }
            _ => {
                let Idle { sender, peer, .. } = idle.remove(position);
                (sender, peer)
            }
        };
        drop(idle);
        Some(Connection { sender, peer, slot })
    }

    pub(super) fn sweep(&self) {
        self.0.retain(|_, slot| {
            let mut idle = lock(&slot.idle);
            idle.retain(|idle| !idle.sender.is_closed() && idle.since.elapsed() < MAX_IDLE);
            !idle.is_empty() || Arc::strong_count(slot) > 1
        });
    }
}

impl Slot {
    pub(super) async fn wait_to_dial(&self) -> Option<tokio::sync::MutexGuard<'_, ()>> {
        let turn = tokio::time::timeout(Duration::from_secs(1), self.dialling.lock()).await.ok();
        turn.filter(|_| !self.declined_h2.load(Ordering::Relaxed))
    }

    pub(super) fn adopt(self: &Arc<Self>, sender: Sender, peer: Option<SocketAddr>) -> Connection {
        self.declined_h2.store(matches!(sender, Sender::Http1(_)), Ordering::Relaxed);
        if let Sender::Http2(shared) = &sender {
            self.keep(Sender::Http2(shared.clone()), peer);
        }
        Connection { sender, peer, slot: Arc::clone(self) }
    }

    fn keep(&self, sender: Sender, peer: Option<SocketAddr>) {
        let mut idle = lock(&self.idle);
        // A server that closes every connection must not fill the list with dead ones.
        while idle.pop_if(|last| last.sender.is_closed()).is_some() {}
        if idle.len() < MAX_IDLE_PER_ORIGIN && !sender.is_closed() {
            idle.push(Idle { sender, peer, since: Instant::now() });
        }
    }
}

impl Sender {
    fn is_ready(&self) -> bool {
        match self {
            Self::Http1(sender) => sender.is_ready(),
            Self::Http2(sender) => !sender.is_closed(),
        }
    }

    fn is_closed(&self) -> bool {
        match self {
            Self::Http1(sender) => sender.is_closed(),
            Self::Http2(sender) => sender.is_closed(),
        }
    }
}

impl Connection {
    pub(super) fn is_h2(&self) -> bool {
        matches!(self.sender, Sender::Http2(_))
    }

    /// On failure, gives the body back if none of the request was sent.
    pub(super) async fn send(
        &mut self,
        request: Request<Body>,
    ) -> Result<Response<Incoming>, (hyper::Error, Option<Body>)> {
        let sent = match &mut self.sender {
            Sender::Http1(sender) => sender.try_send_request(request).await,
            Sender::Http2(sender) => sender.try_send_request(request).await,
        };
        sent.map_err(|mut error| {
            let unsent = error.take_message().map(Request::into_body);
            (error.into_error(), unsent)
        })
    }
}

/// A response's body. Its connection goes back to the pool when it is dropped.
pub(crate) struct Answer {
    /// What was read ahead, and is still to be passed on.
    held: VecDeque<hyper::Result<Frame<Bytes>>>,
    body: Incoming,
    connection: Option<Connection>,
}

impl Answer {
    pub(super) fn new(body: Incoming, connection: Connection) -> Self {
        Self { held: VecDeque::new(), body, connection: Some(connection) }
    }

    /// A copy of the whole body, if it ends well within `limit` bytes. It is still relayed as it came.
    pub(crate) async fn read_ahead(&mut self, limit: usize) -> Option<Vec<u8>> {
        let mut copy = Vec::new();
        while let Some(frame) = self.body.frame().await {
            let is_broken = frame
                .as_ref()
                .map(|frame| copy.extend_from_slice(frame.data_ref().map_or(&[], |piece| piece)))
                .is_err();
            self.held.push_back(frame);
            if is_broken || copy.len() > limit {
                return None;
            }
        }
        Some(copy)
    }
}

impl From<Incoming> for Answer {
    /// From a connection that is not pooled.
    fn from(body: Incoming) -> Self {
        Self { held: VecDeque::new(), body, connection: None }
    }
}

impl http_body::Body for Answer {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        self.held
            .pop_front()
            .map_or_else(|| Pin::new(&mut self.body).poll_frame(context), |frame| Poll::Ready(Some(frame)))
    }

    fn is_end_stream(&self) -> bool {
        self.held.is_empty() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        if self.held.is_empty() { self.body.size_hint() } else { SizeHint::new() }
    }
}

impl Drop for Answer {
    /// One that was not read to its end closes instead of becoming ready, so it is never taken.
    fn drop(&mut self) {
        if let Some(Connection { sender: sender @ Sender::Http1(_), peer, slot }) = self.connection.take() {
            slot.keep(sender, peer);
        }
    }
}

const MAX_IDLE: Duration = Duration::from_secs(50);
const MAX_IDLE_PER_ORIGIN: usize = 4096;
