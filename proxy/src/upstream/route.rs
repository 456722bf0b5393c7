//! From a name to the addresses that may be dialled for it. Only these are ever dialled, so a
//! second DNS answer cannot send a call somewhere that was not judged.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use dashmap::DashMap;
use veda_policies::address::{Barrier, Reach, guard};
use veda_policies::{Endpoint, Host};

use super::Upstream;
use crate::refusal::{Code, Refusal};

pub(crate) struct Route(pub(super) Way);

pub(super) enum Way {
    Direct(Vec<SocketAddr>),
    Proxied,
    /// Not a refusal: the call is allowed, and fails.
    Unresolved(String),
}

impl Route {
    /// Whether it stays on this machine.
    pub(crate) fn is_local(&self) -> bool {
        matches!(&self.0, Way::Direct(addresses) if addresses.iter().all(|address| address.ip().is_loopback()))
    }

    pub(super) fn is_proxied(&self) -> bool {
        matches!(self.0, Way::Proxied)
    }

    /// Whether a connection to `peer`, or to the proxy if there is none, serves this route.
    pub(crate) fn leads_to(&self, peer: Option<SocketAddr>) -> bool {
        match (&self.0, peer) {
            (Way::Direct(addresses), Some(peer)) => addresses.contains(&peer),
            (way, peer) => matches!(way, Way::Proxied) && peer.is_none(),
        }
    }
}

impl Upstream {
    pub(crate) async fn route(
        &self,
        endpoint: &Endpoint,
        reach: Reach,
        listeners: &[SocketAddr],
    ) -> Result<Route, Refusal> {
        let pinned = self.settings.pinned(endpoint);
        let (found, reach) = match pinned {
            Some(address) => (Ok(vec![address]), Reach::Pinned),
            None => (self.names.resolve(endpoint).await, reach),
        };
        let is_local = endpoint.host.is_loopback();
        let is_proxied = pinned.is_none()
            && (!is_local || self.settings.proxy.as_ref().is_some_and(|proxy| proxy.takes_loopback))
            && self
                .settings
                .proxy
                .as_ref()
                .is_some_and(|proxy| !proxy.bypass.iter().any(|host| host.matches(endpoint)));
        let mut addresses = match found {
            Ok(addresses) => addresses,
            // Behind a corporate proxy, outside names often do not resolve at all.
            Err(_) if is_proxied => return Ok(Route(Way::Proxied)),
            Err(cause) => return Ok(Route(Way::Unresolved(cause))),
        };
        let mut barred = None;
        addresses.retain(|address| {
            let passes = guard(*address, &endpoint.host, reach, listeners)
                .and_then(|()| guard_own_interfaces(*address, listeners));
            passes.map_err(|barrier| barred = Some((*address, barrier))).is_ok()
        });
        match barred {
            // The proxy would choose among the addresses itself, so all of them must pass.
            Some((address, barrier)) if addresses.is_empty() || is_proxied => Err(Code::AddressDenied
                .because(format!("{} leads to {address}, which is {barrier}", endpoint.host))),
            _ if is_proxied => Ok(Route(Way::Proxied)),
            _ => Ok(Route(Way::Direct(addresses))),
        }
    }
}

/// A listener on every interface is also at each of this machine's addresses: those that can be bound.
fn guard_own_interfaces(address: SocketAddr, listeners: &[SocketAddr]) -> Result<(), Barrier> {
    let shares_port =
        listeners.iter().any(|listener| listener.ip().is_unspecified() && listener.port() == address.port());
    if shares_port && std::net::UdpSocket::bind((address.ip(), 0)).is_ok() {
        Err(Barrier::OwnListener)
    } else {
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct NameCache(DashMap<Host, Arc<Lookup>>);

struct Lookup {
    started: Instant,
    /// Shared, so that many calls to one name make one query.
    found: tokio::sync::OnceCell<Result<Vec<IpAddr>, String>>,
}

impl NameCache {
    pub(super) async fn resolve(&self, endpoint: &Endpoint) -> Result<Vec<SocketAddr>, String> {
        let with_port = |ips: &[IpAddr]| ips.iter().map(|ip| SocketAddr::new(*ip, endpoint.port)).collect();
        let host = &endpoint.host;
        if let Some(ip) = host.address() {
            return Ok(with_port(&[ip]));
        }
        if host.is_localhost() {
            return Ok(with_port(&[Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]));
        }
        let cached = self.0.get(host).filter(|lookup| lookup.is_fresh()).map(|lookup| Arc::clone(&lookup));
        let lookup = cached.unwrap_or_else(|| {
            if self.0.len() >= MAX_NAMES {
                self.0.clear();
            }
            let lookup = Arc::new(Lookup { started: Instant::now(), found: Default::default() });
            self.0.insert(host.clone(), Arc::clone(&lookup));
            lookup
        });
        let ask = || {
            Box::pin(async {
                let found = tokio::time::timeout(
                    super::dial::CONNECT_TIMEOUT,
                    tokio::net::lookup_host((host.as_str(), 0)),
                )
                .await;
                let found = found.unwrap_or_else(|elapsed| Err(elapsed.into()));
                found
                    .map(|addresses| addresses.map(|address| address.ip()).collect())
                    .map_err(|error| format!("cannot resolve {host}: {error}"))
            })
        };
        lookup.found.get_or_init(ask).await.as_ref().map(|ips| with_port(ips)).map_err(Clone::clone)
    }

    pub(super) fn sweep(&self) {
        self.0.retain(|_, lookup| lookup.is_fresh());
    }
}

impl Lookup {
    fn is_fresh(&self) -> bool {
        let has_failed = matches!(self.found.get(), Some(Err(_)));
        self.started.elapsed() < Duration::from_secs(if has_failed { 2 } else { 30 })
    }
}

const MAX_NAMES: usize = 10_000;
