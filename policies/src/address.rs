//! The address guard: which addresses a call may be sent to.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::{Ipv4Net, Ipv6Net};

use crate::Host;

/// How far the rule that allowed a call reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reach {
    /// A wildcard, or no host at all.
    Public,
    /// A wildcard with `private = true`.
    Private,
    /// No rule, under `--observe`.
    Observed,
    /// The rule spells out this host.
    Named,
    /// The operator gave this very address, or this very URL.
    Pinned,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Barrier {
    #[error("one of veda's own listeners")]
    OwnListener,
    #[error("a private address, which a wildcard reaches only with `private = true`")]
    Private,
    #[error(
        "a loopback or link-local address, which needs a rule for the literal address or `localhost`, or a `resolve` entry"
    )]
    Local,
    #[error("not the address of one machine")]
    NotUnicast,
}

/// Judges `address`, which `host` resolved to. `listeners` are those of every veda process.
pub fn guard(
    address: SocketAddr,
    host: &Host,
    reach: Reach,
    listeners: &[SocketAddr],
) -> Result<(), Barrier> {
    let ip = address.ip().to_canonical();
    let class = classify(ip);
    let is_own = |listener: &SocketAddr| {
        listener.port() == address.port()
            && (listener.ip().to_canonical() == ip
                || ip.is_unspecified()
                || (listener.ip().is_unspecified() && class == Class::Loopback))
    };
    if listeners.iter().any(is_own) {
        return Err(Barrier::OwnListener);
    }
    let is_spelled_out = host.address().is_some() || (host.is_localhost() && class == Class::Loopback);
    match class {
        _ if reach == Reach::Pinned => Ok(()),
        Class::Public => Ok(()),
        Class::Private if reach >= Reach::Private => Ok(()),
        Class::Private => Err(Barrier::Private),
        Class::Loopback if is_spelled_out && reach >= Reach::Observed => Ok(()),
        Class::LinkLocal if is_spelled_out && reach >= Reach::Named => Ok(()),
        Class::Loopback | Class::LinkLocal => Err(Barrier::Local),
        Class::NotUnicast => Err(Barrier::NotUnicast),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Class {
    Public,
    Private,
    Loopback,
    /// Cloud metadata services too, wherever they are.
    LinkLocal,
    NotUnicast,
}

fn classify(ip: IpAddr) -> Class {
    match ip {
        IpAddr::V4(ip) => {
            V4.iter().find(|(range, _)| range.contains(&ip)).map_or(Class::Public, |(_, class)| *class)
        }
        IpAddr::V6(ip) => match embedded_v4(ip) {
            // A translator would deliver it to that address, but never to this machine's loopback.
            Some(inner) => match classify(inner.into()) {
                Class::Loopback => Class::LinkLocal,
                class => class,
            },
            None => {
                V6.iter().find(|(range, _)| range.contains(&ip)).map_or(Class::Private, |(_, class)| *class)
            }
        },
    }
}

/// NAT64 and 6to4.
fn embedded_v4(ip: Ipv6Addr) -> Option<Ipv4Addr> {
    match ip.segments() {
        [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
            Some(Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)))
        }
        _ => None,
    }
}

const fn v4([a, b, c, d]: [u8; 4], length: u8, class: Class) -> (Ipv4Net, Class) {
    (Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), length), class)
}

const fn v6(first: u16, second: u16, last: u16, length: u8, class: Class) -> (Ipv6Net, Class) {
    (Ipv6Net::new_assert(Ipv6Addr::new(first, second, 0, 0, 0, 0, 0, last), length), class)
}

/// The first range that matches decides.
const V4: [(Ipv4Net, Class); 15] = [
    v4([0, 0, 0, 0], 8, Class::NotUnicast),
    v4([224, 0, 0, 0], 3, Class::NotUnicast),
    v4([127, 0, 0, 0], 8, Class::Loopback),
    v4([169, 254, 0, 0], 16, Class::LinkLocal),
    v4([100, 100, 100, 200], 32, Class::LinkLocal),
    v4([168, 63, 129, 16], 32, Class::LinkLocal),
    v4([192, 0, 0, 0], 24, Class::LinkLocal),
    v4([10, 0, 0, 0], 8, Class::Private),
    v4([100, 64, 0, 0], 10, Class::Private),
    v4([172, 16, 0, 0], 12, Class::Private),
    v4([192, 168, 0, 0], 16, Class::Private),
    v4([198, 18, 0, 0], 15, Class::Private),
    v4([192, 0, 2, 0], 24, Class::Private),
    v4([198, 51, 100, 0], 24, Class::Private),
    v4([203, 0, 113, 0], 24, Class::Private),
];

const V6: [(Ipv6Net, Class); 8] = [
    v6(0, 0, 1, 128, Class::Loopback),
    v6(0, 0, 0, 96, Class::NotUnicast),
    v6(0xff00, 0, 0, 8, Class::NotUnicast),
    v6(0xfe80, 0, 0, 10, Class::LinkLocal),
    v6(0xfd00, 0xec2, 0, 32, Class::LinkLocal),
    v6(0x2001, 0, 0, 32, Class::Private),
    v6(0x2001, 0xdb8, 0, 32, Class::Private),
    v6(0x2000, 0, 0, 3, Class::Public),
];

#[cfg(test)]
mod tests {
    use super::Barrier::*;
    use super::Reach::{Named, Observed, Pinned, Public};
    use super::*;

    /// A table, and nothing else: no address here is ever dialled.
    #[test]
    fn each_address_needs_its_reach() {
        let listeners = ["127.0.0.1:3128".parse().unwrap(), "0.0.0.0:3100".parse().unwrap()];
        for (address, host, reach, expected) in [
            ("93.184.216.34:443", "a.test", Public, Ok(())),
            ("[2606:4700::1]:443", "a.test", Public, Ok(())),
            ("[64:ff9b::5db8:d822]:443", "a.test", Public, Ok(())),
            ("10.0.0.1:80", "a.test", Public, Err(Private)),
            ("10.0.0.1:80", "10.0.0.1", Public, Err(Private)),
            ("100.64.0.1:80", "a.test", Public, Err(Private)),
            ("[fc00::1]:80", "a.test", Public, Err(Private)),
            ("[::ffff:192.168.0.1]:80", "a.test", Public, Err(Private)),
            ("[2002:a00:1::]:80", "a.test", Public, Err(Private)),
            ("[2001::1]:80", "a.test", Public, Err(Private)),
            ("172.31.0.1:80", "a.test", Reach::Private, Ok(())),
            ("172.31.0.1:80", "a.test", Named, Ok(())),
            ("127.0.0.1:80", "a.test", Named, Err(Local)),
            ("127.0.0.1:80", "127.0.0.1", Reach::Private, Err(Local)),
            ("127.0.0.1:80", "127.0.0.1", Named, Ok(())),
            ("[::1]:80", "localhost", Observed, Ok(())),
            ("127.0.0.1:80", "a.test", Pinned, Ok(())),
            ("169.254.169.254:80", "a.test", Named, Err(Local)),
            ("169.254.169.254:80", "localhost", Named, Err(Local)),
            ("169.254.169.254:80", "169.254.169.254", Observed, Err(Local)),
            ("169.254.169.254:80", "169.254.169.254", Named, Ok(())),
            ("[64:ff9b::a9fe:a9fe]:80", "a.test", Named, Err(Local)),
            ("[fd00:ec2::254]:80", "a.test", Reach::Private, Err(Local)),
            ("100.100.100.200:80", "a.test", Reach::Private, Err(Local)),
            ("0.0.0.0:80", "0.0.0.0", Named, Err(NotUnicast)),
            ("[::]:80", "a.test", Named, Err(NotUnicast)),
            ("255.255.255.255:80", "a.test", Named, Err(NotUnicast)),
            ("127.0.0.1:3128", "127.0.0.1", Pinned, Err(OwnListener)),
            ("[::ffff:127.0.0.1]:3128", "localhost", Named, Err(OwnListener)),
            ("0.0.0.0:3128", "a.test", Pinned, Err(OwnListener)),
            ("127.0.0.9:3100", "127.0.0.9", Named, Err(OwnListener)),
            ("127.0.0.9:3128", "127.0.0.9", Named, Ok(())),
        ] {
            let found = guard(address.parse().unwrap(), &Host::parse(host).unwrap(), reach, &listeners);
            assert_eq!(found, expected, "{address} as {host} with {reach:?}");
        }
    }
}
