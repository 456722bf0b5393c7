//! Inside `veda run`, a wrapper holds no keys and decides nothing: it copies bytes between its client,
//! the run's own process and its server, and that process does the relaying.
//!
//! MCP clients strip the environment, so the wrapper finds the run by its own ancestry. It connects
//! once as the client's side and, if it starts the server, once more as the server's side.

use std::collections::HashMap;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::{Arc, Mutex};
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use uuid::Uuid;

use super::child::ServerProcess;
use super::lines::{Link, MAX_CLIENT_MESSAGE, MAX_SERVER_MESSAGE, standard_streams};
use super::relay::{Relay, Whereabouts};
use crate::gateway::Threads;
use crate::home::make_private_folder;
use crate::launch::Launch;
use crate::lock;
use crate::pipeline::Identity;
use crate::scratch::Scratch;

/// A wrapper's first line on each connection. The run answers with its proxy variables.
#[derive(Serialize, Deserialize)]
struct Hello {
    name: String,
    pair: Uuid,
    is_server_side: bool,
    is_remote: bool,
}

type Variables = Vec<(String, String)>;
type Connection = BufReader<UnixStream>;

/// A run's socket, which is removed on drop.
pub(crate) struct Socket(PathBuf);

impl Socket {
    pub(crate) fn serve(identity: &Arc<Identity>, variables: Variables) -> Result<Self> {
        let socket = Self::at(own_folder()?.join(socket_name(std::process::id())));
        let path = socket.path();
        let listener =
            UnixListener::bind(path).with_context(|| format!("cannot listen at {}", path.display()))?;
        let host = Arc::new(Host { identity: Arc::clone(identity), variables, waiting: Mutex::default() });
        tokio::spawn(async move {
            while let Ok((connection, _)) = listener.accept().await {
                host.identity.gateway.tasks.spawn(Arc::clone(&host).greet(BufReader::new(connection)));
            }
        });
        Ok(socket)
    }

    /// Clears the way for a socket at `path`.
    pub(crate) fn at(path: PathBuf) -> Self {
        let _ = fs::remove_file(&path);
        Self(path)
    }

    pub(crate) fn path(&self) -> &std::path::Path {
        &self.0
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

struct Host {
    identity: Arc<Identity>,
    variables: Variables,
    /// Server sides whose client side has yet to connect.
    waiting: Mutex<HashMap<Uuid, Connection>>,
}

impl Host {
    async fn greet(self: Arc<Self>, mut connection: Connection) -> Result<()> {
        let hello: Hello = read_json(&mut connection).await?;
        if hello.is_server_side {
            lock(&self.waiting).insert(hello.pair, connection);
            return Ok(());
        }
        write_json(&mut connection, &self.variables).await?;
        let server = tokio::time::timeout(std::time::Duration::from_secs(5), async {
            loop {
                let arrived = lock(&self.waiting).remove(&hello.pair);
                match arrived {
                    Some(server) => break server,
                    None => tokio::time::sleep(std::time::Duration::from_millis(1)).await,
                }
            }
        });
        let link = |connection, limit| {
            let (reader, writer) = tokio::io::split(connection);
            Link::over(reader, writer, limit).0
        };
        let (client, server) =
            (link(connection, MAX_CLIENT_MESSAGE), link(server.await?, MAX_SERVER_MESSAGE));
        Relay::run(
            &self.identity.gateway,
            self.identity.caller(),
            &hello.name,
            if hello.is_remote { Whereabouts::Remote } else { Whereabouts::Local(None) },
            client,
            server,
            std::future::pending(),
        )
        .await;
        Ok(())
    }
}

/// The socket of the nearest `veda run` among this process's ancestors.
pub(crate) fn find() -> Option<PathBuf> {
    let ancestors = std::iter::successors(Some(std::os::unix::process::parent_id()), |pid| {
        parent_of(*pid).filter(|parent| *parent > 0)
    });
    let mut sockets = ancestors.take_while(|_| is_own_folder()).map(|pid| folder().join(socket_name(pid)));
    sockets.find(|socket| std::os::unix::net::UnixStream::connect(socket).is_ok())
}

/// Wraps a server on behalf of the run at `socket`. Returns the server's status if it left by itself.
pub(crate) fn wrap(socket: PathBuf, name: &str, server: Server) -> Result<Option<ExitStatus>> {
    let pair = Uuid::new_v4();
    let connect = |is_server_side| -> Result<_> {
        let mut connection = std::os::unix::net::UnixStream::connect(&socket)?;
        let hello = Hello {
            name: name.to_owned(),
            pair,
            is_server_side,
            is_remote: matches!(server, Server::Remote(_)),
        };
        connection
            .write_all(format!("{}\n", serde_json::to_string(&hello)?).as_bytes())
            .map(|()| connection)
            .map_err(Into::into)
    };
    let (server_side, client_side) = (connect(true)?, connect(false)?);
    // The run sends nothing more until it is sent something.
    let variables: Variables = serde_json::from_str(
        &io::BufRead::lines(io::BufReader::new(&client_side)).next().context("the run has ended")??,
    )?;
    let variable = |name: &str| {
        variables
            .iter()
            .find(|(known, _)| known == name)
            .map(|(_, value)| serde_json::Value::from(value.as_str()))
            .unwrap_or_default()
    };
    let split = |side: std::os::unix::net::UnixStream| {
        side.set_nonblocking(true).and_then(|()| UnixStream::from_std(side)).map(UnixStream::into_split)
    };
    let serve_client = async || {
        let ((for_client, of_client), (from_client, to_client)) = (split(client_side)?, standard_streams()?);
        tokio::spawn(pump(from_client, of_client));
        tokio::select! { copied = pump(for_client, to_client) => copied, () = crate::launch::termination() => Ok(()) }
    };
    match server {
        Server::Command(mut launch) => {
            launch.variables = variables;
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let status = runtime.block_on(async {
                let ((mut process, from_server, to_server), (for_server, of_server)) =
                    (ServerProcess::spawn(&launch)?, split(server_side)?);
                tokio::spawn(pump(for_server, to_server));
                tokio::spawn(pump(from_server, of_server));
                tokio::select! { _ = serve_client() => {}, () = process.ended() => {} }
                Ok(process.stop().await)
            });
            runtime.shutdown_background();
            status
        }
        // The URL is the agent's own word, so it is reached through the run's proxy like any other.
        Server::Remote(remote) => {
            let (scratch, upstream) = (
                Scratch::new()?,
                format!(
                    "[upstream]\nproxy = {}\nca = [{}]\nproxy_loopback = true",
                    variable("HTTP_PROXY"),
                    variable("SSL_CERT_FILE")
                ),
            );
            scratch.setup(&upstream, Vec::new())?.run(Threads::One, async |gateway| {
                let (for_server, of_server) = split(server_side)?;
                tokio::spawn(
                    Link::over(for_server, of_server, MAX_CLIENT_MESSAGE).0.join(remote.link(gateway).0),
                );
                Ok(serve_client().await.map(|()| None)?)
            })
        }
    }
}

pub(crate) enum Server {
    Command(Launch),
    Remote(super::bridge::Remote),
}

async fn pump(
    mut from: impl tokio::io::AsyncRead + Unpin,
    mut to: impl tokio::io::AsyncWrite + Unpin,
) -> io::Result<()> {
    let _ = tokio::io::copy(&mut from, &mut to).await;
    to.shutdown().await
}

async fn read_json<T: serde::de::DeserializeOwned>(connection: &mut Connection) -> Result<T> {
    let mut line = Vec::new();
    connection.take(1 << 20).read_until(b'\n', &mut line).await?;
    Ok(serde_json::from_slice(&line)?)
}

async fn write_json(connection: &mut Connection, value: &impl Serialize) -> Result<()> {
    Ok(connection.write_all(format!("{}\n", serde_json::to_string(value)?).as_bytes()).await?)
}

/// Not under `TMPDIR`, which a client may have stripped too.
pub(crate) fn folder() -> PathBuf {
    format!("/tmp/veda-{}", rustix::process::getuid().as_raw()).into()
}

/// The same, made if need be.
pub(crate) fn own_folder() -> Result<PathBuf> {
    make_private_folder(&folder())?;
    ensure!(is_own_folder(), "{} belongs to someone else", folder().display());
    Ok(folder())
}

pub(crate) fn socket_name(pid: u32) -> String {
    format!("{pid}.sock")
}

fn is_own_folder() -> bool {
    fs::symlink_metadata(folder()).is_ok_and(|found| {
        found.is_dir() && found.uid() == rustix::process::getuid().as_raw() && found.mode() & 0o077 == 0
    })
}

#[cfg(target_os = "linux")]
fn parent_of(pid: u32) -> Option<u32> {
    fs::read_to_string(format!("/proc/{pid}/stat"))
        .ok()?
        .rsplit_once(')')?
        .1
        .split_whitespace()
        .nth(1)?
        .parse()
        .ok()
}

#[cfg(not(target_os = "linux"))]
fn parent_of(pid: u32) -> Option<u32> {
    let listing =
        std::process::Command::new("/bin/ps").args(["-o", "ppid=", "-p", &pid.to_string()]).output().ok()?;
    String::from_utf8_lossy(&listing.stdout).trim().parse().ok()
}
