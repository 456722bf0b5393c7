//! A loopback server that remembers every byte that it receives.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use rustls::{ServerConfig, ServerConnection, StreamOwned};

pub(crate) struct Origin {
    pub(crate) address: String,
    received: Arc<Mutex<Vec<u8>>>,
    connections: Arc<AtomicUsize>,
}

pub(crate) struct Request {
    pub(crate) head: String,
    pub(crate) body: String,
}

impl Request {
    /// The method and target.
    pub(crate) fn line(&self) -> &str {
        self.head.split(" HTTP/").next().unwrap()
    }

    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.head
            .lines()
            .filter_map(|line| line.split_once(": "))
            .find(|(found, _)| found.eq_ignore_ascii_case(name))
            .map(|(_, value)| value)
    }
}

/// Writes the whole response. Returning an error closes the connection.
type Respond = dyn Fn(&Request, &mut dyn Write) -> std::io::Result<()> + Send + Sync;

pub(crate) fn respond(out: &mut dyn Write, status: u16, headers: &str, body: &str) -> std::io::Result<()> {
    out.write_all(
        format!("HTTP/1.1 {status} X\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len()).as_bytes(),
    )
}

impl Origin {
    /// Answers each request with its own first line.
    pub(crate) fn echo() -> Self {
        Self::new(|request, out| respond(out, 200, "", request.line()))
    }

    pub(crate) fn new(
        respond: impl Fn(&Request, &mut dyn Write) -> std::io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self::start(None, Arc::new(respond))
    }

    pub(crate) fn start(tls: Option<Arc<ServerConfig>>, respond: Arc<Respond>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let origin = Self {
            address: listener.local_addr().unwrap().to_string(),
            received: Arc::default(),
            connections: Arc::default(),
        };
        let (received, connections) = (Arc::clone(&origin.received), Arc::clone(&origin.connections));
        thread::spawn(move || {
            for tcp in listener.incoming().flatten() {
                connections.fetch_add(1, Ordering::SeqCst);
                tcp.set_nodelay(true).unwrap();
                let (tls, respond, received) = (tls.clone(), Arc::clone(&respond), Arc::clone(&received));
                thread::spawn(move || match tls {
                    Some(tls) => serve(
                        StreamOwned::new(ServerConnection::new(tls).unwrap(), tcp),
                        &*respond,
                        &received,
                    ),
                    None => serve(tcp, &*respond, &received),
                });
            }
        });
        origin
    }

    pub(crate) fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    pub(crate) fn received(&self) -> String {
        String::from_utf8_lossy(&self.received.lock().unwrap()).into_owned()
    }

    pub(crate) fn connections(&self) -> usize {
        self.connections.load(Ordering::SeqCst)
    }
}

fn serve(connection: impl Read + Write, respond: &Respond, received: &Mutex<Vec<u8>>) -> std::io::Result<()> {
    let mut connection = BufReader::new(connection);
    loop {
        let mut request = Request { head: String::new(), body: String::new() };
        while !request.head.ends_with("\r\n\r\n") {
            if connection.read_line(&mut request.head)? == 0 {
                return Ok(());
            }
        }
        received.lock().unwrap().extend(request.head.as_bytes());
        let mut body = Vec::new();
        match request.header("content-length") {
            Some(length) => drop((&mut connection).take(length.parse().unwrap()).read_to_end(&mut body)?),
            None if request.header("transfer-encoding").is_some() => {
                while !body.ends_with(b"0\r\n\r\n") && connection.read_until(b'\n', &mut body)? > 0 {}
            }
            None => {}
        }
        received.lock().unwrap().extend(&body);
        request.body = String::from_utf8_lossy(&body).into_owned();
        respond(&request, connection.get_mut())?;
    }
}
