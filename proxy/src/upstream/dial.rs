//! New connections: TCP, a corporate proxy's tunnel, TLS, then HTTP.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use http::{Request, StatusCode, header};
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use veda_policies::{Endpoint, Scheme};

use super::pool::{Connection, Origin, Sender};
use super::route::Way;
use super::{Route, Upstream, failure};
use crate::refusal::{Code, Refusal};

pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

impl std::fmt::Debug for dyn Io {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("a connection")
    }
}

type Error = Box<dyn std::error::Error + Send + Sync>;

impl Upstream {
    /// A plain byte stream to `endpoint`.
    pub(crate) async fn open(&self, endpoint: &Endpoint, route: &Route) -> Result<Box<dyn Io>, Refusal> {
        in_time(endpoint, async { Ok(self.stream(endpoint, route, true).await?.0) }).await
    }

    pub(super) async fn connect(&self, origin: &Origin, route: &Route) -> Result<Connection, Refusal> {
        // One HTTP/2 connection serves every call, so the others wait to see whether they get one.
        let slot = self.pool.slot(origin);
        let _turn = if origin.offers_h2 { slot.wait_to_dial().await } else { None };
        if let Some(connection) = self.pool.take(origin, route).filter(Connection::is_h2) {
            return Ok(connection);
        }
        let (sender, peer) = in_time(&origin.endpoint, self.handshake(origin, route)).await?;
        Ok(slot.adopt(sender, peer))
    }

    async fn handshake(&self, origin: &Origin, route: &Route) -> Result<(Sender, Option<SocketAddr>), Error> {
        let is_tls = origin.scheme == Scheme::Https;
        let (mut io, peer) = self.stream(&origin.endpoint, route, is_tls || origin.offers_h2).await?;
        let mut is_h2 = origin.offers_h2;
        if is_tls {
            let name = ServerName::try_from(origin.endpoint.host.as_str().to_owned())?;
            let tls = TlsConnector::from(self.settings.tls(origin.offers_h2)?).connect(name, io).await?;
            is_h2 = tls.get_ref().1.alpn_protocol() == Some(b"h2");
            io = Box::new(tls);
        }
        if is_h2 {
            let mut builder = http2::Builder::new(TokioExecutor::new());
            // A stream that nobody reads must not be able to use up the whole connection's window.
            builder
                .initial_stream_window_size(1 << 20)
                .initial_connection_window_size(1 << 28)
                .max_header_list_size(MAX_HEAD_BYTES);
            let (sender, driver) = builder.handshake(TokioIo::new(io)).await?;
            tokio::spawn(driver);
            return Ok((Sender::Http2(sender), peer));
        }
        let mut builder = http1::Builder::new();
        builder
            .preserve_header_case(true)
            .title_case_headers(true)
            .allow_obsolete_multiline_headers_in_responses(true);
        let (sender, driver) = builder.handshake(TokioIo::new(io)).await?;
        tokio::spawn(driver.with_upgrades());
        Ok((Sender::Http1(sender), peer))
    }

    /// Also returns the address reached, unless it is a corporate proxy's.
    async fn stream(
        &self,
        endpoint: &Endpoint,
        route: &Route,
        tunnels: bool,
    ) -> Result<(Box<dyn Io>, Option<SocketAddr>), Error> {
        let proxy = match (&route.0, &self.settings.proxy) {
            (Way::Direct(addresses), _) => {
                return Ok(first_to_connect(addresses)
                    .await
                    .map(|(tcp, peer)| (Box::new(tcp) as _, Some(peer)))?);
            }
            (Way::Unresolved(cause), _) => return Err(cause.as_str().into()),
            (Way::Proxied, proxy) => proxy.as_ref().ok_or("no upstream proxy is configured")?,
        };
        let addresses = match self.settings.pinned(&proxy.endpoint) {
            Some(address) => vec![address],
            None => self.names.resolve(&proxy.endpoint).await?,
        };
        let (tcp, _) = first_to_connect(&addresses)
            .await
            .map_err(|error| format!("the upstream proxy {}: {error}", proxy.endpoint))?;
        if !tunnels {
            return Ok((Box::new(tcp), None));
        }
        let (mut sender, driver) =
            http1::Builder::new().title_case_headers(true).handshake(TokioIo::new(tcp)).await?;
        tokio::spawn(driver.with_upgrades());
        let mut request = Request::connect(endpoint.to_string())
            .header(header::HOST, endpoint.to_string())
            .body(String::new())?;
        request
            .headers_mut()
            .extend(proxy.credential.clone().map(|credential| (header::PROXY_AUTHORIZATION, credential)));
        let response = sender.send_request(request).await?;
        match response.status() {
            status if status.is_success() => {
                Ok((Box::new(TokioIo::new(hyper::upgrade::on(response).await?)), None))
            }
            StatusCode::PROXY_AUTHENTICATION_REQUIRED => Err(PROXY_REFUSED.into()),
            status => Err(format!("the upstream proxy answered {status}").into()),
        }
    }
}

async fn in_time<T>(endpoint: &Endpoint, work: impl Future<Output = Result<T, Error>>) -> Result<T, Refusal> {
    match tokio::time::timeout(CONNECT_TIMEOUT, work).await {
        Ok(done) => done.map_err(|error| failure(endpoint, error.as_ref(), false)),
        Err(_) => Err(Code::UpstreamTimeout.because(format!("{endpoint}: no connection within 10 seconds"))),
    }
}

/// Starts on the next address as soon as one fails or is slow, so a dead IPv6 route costs little.
async fn first_to_connect(addresses: &[SocketAddr]) -> io::Result<(TcpStream, SocketAddr)> {
    let (mut waiting, mut attempts) = (addresses.iter().copied(), FuturesUnordered::new());
    let mut last_error = io::Error::other("it has no address");
    loop {
        attempts.extend(
            waiting
                .next()
                .map(|address| async move { TcpStream::connect(address).await.map(|tcp| (tcp, address)) }),
        );
        match tokio::time::timeout(Duration::from_millis(250), attempts.next()).await {
            Ok(Some(Ok((tcp, address)))) => return tcp.set_nodelay(true).map(|()| (tcp, address)),
            Ok(Some(Err(error))) => last_error = error,
            Ok(None) => return Err(last_error),
            Err(_) => {}
        }
    }
}

pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
pub(super) const PROXY_REFUSED: &str = "the upstream proxy answered 407; check its credentials in [upstream]";
const MAX_HEAD_BYTES: u32 = 256 << 10;
