//! Hosts with one spelling, and the patterns that match them.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use crate::{Ambiguity, Pattern};

/// A lower-case ASCII name without a final dot, or an address in its usual form.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Host {
    text: Arc<str>,
    address: Option<IpAddr>,
}

impl Host {
    pub fn parse(text: &str) -> Result<Self, Ambiguity> {
        let refuse = |why: &str| Ambiguity(format!("the host `{text:.100}` {why}"));
        if let Some(inner) = text.strip_prefix('[') {
            let address = inner.strip_suffix(']').and_then(|inner| inner.parse::<Ipv6Addr>().ok());
            let address =
                address.ok_or_else(|| refuse("has brackets but is not an IPv6 address"))?.to_canonical();
            return Ok(Self { text: address.to_string().into(), address: Some(address) });
        }
        let name = text.strip_suffix('.').unwrap_or(text);
        if let Ok(address) = name.parse::<Ipv4Addr>() {
            return Ok(Self { text: name.into(), address: Some(address.into()) });
        }
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        if name.len() > 253 || !name.split('.').all(is_label) {
            return Err(refuse("is not a host name"));
        }
        let name = name.to_ascii_lowercase();
        let last = name.rsplit('.').next().unwrap_or_default();
        if last.bytes().all(|byte| byte.is_ascii_digit()) || last.starts_with("0x") {
            return Err(refuse("could be read as an address; write it as four decimal numbers"));
        }
        Ok(Self { text: name.into(), address: None })
    }

    /// Without brackets.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn address(&self) -> Option<IpAddr> {
        self.address
    }

    pub fn is_localhost(&self) -> bool {
        &*self.text == "localhost"
    }

    /// By its spelling alone: no name is looked up.
    pub fn is_loopback(&self) -> bool {
        self.is_localhost() || self.address.is_some_and(|ip| ip.is_loopback())
    }
}

/// As in a URL.
impl fmt::Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address {
            Some(IpAddr::V6(_)) => write!(formatter, "[{}]", self.text),
            _ => formatter.write_str(&self.text),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    pub host: Host,
    pub port: u16,
}

impl Endpoint {
    /// Reads `host` or `host:port`.
    pub fn parse(authority: &str, default_port: Option<u16>) -> Result<Self, Ambiguity> {
        if authority.contains('@') {
            return Err(Ambiguity("a user name or password in the URL's host; send it in a header".into()));
        }
        let (host, port) = split_port(authority)?;
        let port =
            port.or(default_port).ok_or_else(|| Ambiguity(format!("`{authority:.100}` names no port")))?;
        Ok(Self { host: Host::parse(host)?, port })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.host, self.port)
    }
}

/// A host with `*` wildcards, and a port if only one is meant.
#[derive(Clone, Debug)]
pub struct HostPattern {
    pub(crate) name: Pattern,
    port: Option<u16>,
}

impl HostPattern {
    pub fn parse(text: &str) -> Result<Self, Ambiguity> {
        let bracketed = text.parse::<Ipv6Addr>().map(|address| format!("[{address}]"));
        let text = bracketed.as_deref().unwrap_or(text);
        let (host, port) = split_port(text.strip_suffix(":*").unwrap_or(text))?;
        let host =
            idna::domain_to_ascii(host).map_err(|_| Ambiguity(format!("`{host}` is not a host name")))?;
        let name = if host.contains('*') {
            Host::parse(&host.replace('*', "x"))
                .map_err(|_| Ambiguity(format!("`{host}` is not a host name")))?;
            Pattern::new(host.trim_end_matches('.'))
        } else {
            Pattern::new(Host::parse(&host)?.as_str())
        };
        Ok(Self { name, port })
    }

    pub fn matches(&self, endpoint: &Endpoint) -> bool {
        self.port.is_none_or(|port| port == endpoint.port) && self.name.matches(endpoint.host.as_str())
    }

    /// The one endpoint that it names, if it has no wildcard.
    pub fn endpoint(&self, default_port: u16) -> Option<Endpoint> {
        let name = self.name.as_str();
        let host = Host::parse(name).or_else(|_| Host::parse(&format!("[{name}]"))).ok()?;
        Some(Endpoint { host, port: self.port.unwrap_or(default_port) })
    }

    pub fn is_exact(&self) -> bool {
        self.name.is_literal()
    }
}

fn split_port(authority: &str) -> Result<(&str, Option<u16>), Ambiguity> {
    let Some((host, port)) = authority.rsplit_once(':').filter(|(_, port)| !port.contains(']')) else {
        return Ok((authority, None));
    };
    let number = port.parse().ok().filter(|number| *number != 0 && !port.starts_with('+'));
    Ok((host, Some(number.ok_or_else(|| Ambiguity(format!("`{port:.20}` is not a port")))?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_host_become_one() {
        for (text, expected) in [
            ("API.Example.COM.", "api.example.com:443"),
            ("[::FFFF:127.0.0.1]:80", "127.0.0.1:80"),
            ("[0:0::1]", "[::1]:443"),
            ("a_b.test:08080", "a_b.test:8080"),
        ] {
            assert_eq!(Endpoint::parse(text, Some(443)).unwrap().to_string(), expected);
        }
    }

    #[test]
    fn what_resolvers_read_differently_is_refused() {
        let hosts = "[a.test] [[a.test]] [[::1]] [fe80::1%25lo] 127.1 2130706433 0x7f.1 0x7f000001 0177.0.0.1 a..test \
                     a.test.. u@a.test a%2etest a.test: a.test:0 a.test:+1 a.test:65536 ::1 é.test";
        for text in hosts.split(' ').chain([""]) {
            assert!(Endpoint::parse(text, Some(443)).is_err(), "{text}");
        }
    }

    #[test]
    fn patterns_are_normalised_as_hosts_are() {
        for (pattern, host, expected) in [
            ("*.Example.com", "a.b.example.com", true),
            ("*.example.com", "example.com", false),
            ("*.example.com", "a.example.com.evil.test", false),
            ("bücher.test", "xn--bcher-kva.test", true),
            ("::1", "[::1]:9", true),
            ("a.test:22", "a.test", false),
            ("a.test:*", "a.test:1", true),
        ] {
            let endpoint = Endpoint::parse(host, Some(443)).unwrap();
            assert_eq!(HostPattern::parse(pattern).unwrap().matches(&endpoint), expected, "{pattern} {host}");
        }
    }
}
