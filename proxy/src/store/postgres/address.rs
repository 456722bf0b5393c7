//! A Postgres URL. TLS is always verified, and only this machine is spoken to without it.

use std::sync::Arc;

use tokio_postgres::config::{Host, SslMode};
use tokio_postgres::{Client, Config};
use tokio_postgres_rustls::MakeRustlsConnect;
use veda_certs::Trust;

pub(crate) struct Address {
    settings: Config,
    tls: MakeRustlsConnect,
}

impl Address {
    /// An error never quotes the URL, which holds a password.
    pub(crate) fn parse(url: &str, trust: &Trust) -> Result<Self, String> {
        let (base, query) = url.trim().split_once('?').unwrap_or((url.trim(), ""));
        let (mut trust, mut kept) = (trust.clone(), Vec::new());
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            match pair.split_once('=') {
                Some(("sslmode", "verify-full" | "verify-ca")) => kept.push("sslmode=require"),
                Some(("sslrootcert", "system") | ("pgbouncer", _)) => {}
                Some(("sslrootcert", file)) => {
                    let read =
                        std::fs::read(&*percent_encoding::percent_decode_str(file).decode_utf8_lossy())
                            .map_err(|error| error.to_string());
                    read.and_then(|pem| trust.add_pem(&pem).map_err(|error| error.to_string()))
                        .map_err(|cause| format!("has an `sslrootcert` that cannot be used: {cause}"))?;
                }
                _ => kept.push(pair),
            }
        }
        let whole = if kept.is_empty() {
            base.replace("sslmode=verify-full", "sslmode=require")
        } else {
            format!("{base}?{}", kept.join("&"))
        };
        let mut settings: Config = whole.parse().map_err(|_| "is not a Postgres URL")?;
        let is_here = |name: &str| {
            name == "localhost" || name.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
        };
        let is_local =
            settings.get_hosts().iter().all(|host| !matches!(host, Host::Tcp(name) if !is_here(name)))
                && settings.get_hostaddrs().iter().all(std::net::IpAddr::is_loopback);
        if settings.get_ssl_mode() == SslMode::Prefer {
            settings.ssl_mode(if is_local && !query.contains("sslrootcert=") {
                SslMode::Disable
            } else {
                SslMode::Require
            });
        }
        if settings.get_application_name().is_none() {
            settings.application_name("veda");
        }
        let tls = trust.client_config(&[]).map_err(|error| error.to_string())?;
        Ok(Self { settings, tls: MakeRustlsConnect::new(Arc::unwrap_or_clone(tls)) })
    }

    pub(crate) async fn connect(&self) -> Result<Client, tokio_postgres::Error> {
        let (client, connection) = self.settings.connect(self.tls.clone()).await?;
        tokio::spawn(connection);
        Ok(client)
    }
}
