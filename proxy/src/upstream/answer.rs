//! A response's body, and the filters that it passes through on its way to the agent.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use hyper::body::Incoming;

use super::pool::Connection;

/// Its connection goes back to the pool when it is dropped.
pub(crate) struct Answer {
    /// What was read ahead, and is still to be passed on.
    held: VecDeque<hyper::Result<Frame<Bytes>>>,
    body: Option<Incoming>,
    /// None is left once they have had the last piece.
    filters: Vec<Box<dyn Filter>>,
    connection: Option<Connection>,
}

pub(crate) trait Filter: Send + Sync {
    /// What to pass on now. Only a body that ends well has a last piece, which may be empty.
    fn pass(&mut self, piece: Bytes, is_last: bool) -> Bytes;

    fn pass_trailers(&self, _: &mut http::HeaderMap) {}

    fn keeps_length(&self) -> bool {
        true
    }
}

impl Answer {
    pub(crate) fn new(body: Incoming) -> Self {
        Self { held: VecDeque::new(), body: Some(body), filters: Vec::new(), connection: None }
    }

    pub(super) fn on(mut self, connection: Connection) -> Self {
        self.connection = Some(connection);
        self
    }

    pub(crate) fn add_filter(&mut self, filter: Box<dyn Filter>) {
        self.filters.push(filter);
    }

    /// In place of a body that has been read to its end.
    pub(crate) fn replace(&mut self, body: Bytes) {
        (self.held, self.body) = ([Ok(Frame::data(body))].into(), None);
    }

    /// A copy of the whole body, if it ends well within `limit` bytes. It is still relayed as it came.
    pub(crate) async fn read_ahead(&mut self, limit: usize) -> Option<Vec<u8>> {
        let mut copy = Vec::new();
        while let Some(frame) = self.body.as_mut()?.frame().await {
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

    fn is_drained(&self) -> bool {
        self.held.is_empty() && self.body.as_ref().is_none_or(Body::is_end_stream)
    }
}

impl Body for Answer {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        loop {
            let next = match (self.held.pop_front(), &mut self.body) {
                (None, Some(body)) => ready!(Pin::new(body).poll_frame(context)),
                (held, _) => held,
            };
            let (piece, is_last) = match next.transpose()?.map(Frame::into_data) {
                next if self.filters.is_empty() => {
                    return Poll::Ready(
                        next.map(|frame| Ok(frame.map_or_else(|trailers| trailers, Frame::data))),
                    );
                }
                Some(Ok(piece)) => (piece, self.is_drained()),
                end => {
                    self.body = None;
                    let mut trailers = end.and_then(Result::err);
                    if let Some(trailers) = trailers.as_mut().and_then(Frame::trailers_mut) {
                        self.filters.iter().for_each(|filter| filter.pass_trailers(trailers));
                    }
                    self.held.extend(trailers.map(Ok));
                    (Bytes::new(), true)
                }
            };
            let piece = self.filters.iter_mut().fold(piece, |piece, filter| filter.pass(piece, is_last));
            if is_last {
                self.filters.clear();
            }
            if !piece.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(piece))));
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.is_drained() && self.filters.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        let is_as_sent = self.held.is_empty() && self.filters.iter().all(|filter| filter.keeps_length());
        self.body.as_ref().filter(|_| is_as_sent).map(Body::size_hint).unwrap_or_default()
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        self.connection.take().into_iter().for_each(Connection::release);
    }
}
