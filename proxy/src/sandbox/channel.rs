//! Between the run and its sandbox's process 1. A socket stays in the network that it was made in,
//! so passing sockets is all that it takes to join the two.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};

/// The run's end.
pub(crate) struct Channel(Mutex<UnixStream>);

impl Channel {
    /// Blocks until the sandbox is ready, and gives the listeners through which it reaches out.
    pub(crate) fn accept(sandbox: UnixStream) -> Result<(Self, Vec<TcpListener>)> {
        let (_, exits) = receive(&sandbox)?;
        Ok((Self(Mutex::new(sandbox)), exits.into_iter().map(TcpListener::from).collect()))
    }

    /// Has the sandbox pass each connection to `listener` on to the same port inside.
    pub(crate) fn publish(&self, listener: &TcpListener) -> io::Result<()> {
        send(&crate::lock(&self.0), listener.local_addr()?.port(), &[listener.as_fd()])
    }

    /// A connection to whatever listens at `port` inside, if anything does. Blocks.
    pub(crate) fn dial(&self, port: u16) -> Option<TcpStream> {
        let sandbox = crate::lock(&self.0);
        send(&sandbox, port, &[]).and_then(|()| receive(&sandbox)).ok()?.1.pop().map(TcpStream::from)
    }
}

pub(super) fn hand_over(run: &UnixStream, exits: &[TcpListener]) -> Result<()> {
    Ok(send(run, 0, &exits.iter().map(AsFd::as_fd).collect::<Vec<_>>())?)
}

/// The sandbox's end.
pub(super) fn serve(run: &UnixStream) -> io::Result<()> {
    loop {
        let (port, mut sockets) = receive(run)?;
        match sockets.pop().map(TcpListener::from) {
            Some(published) => drop(thread::Builder::new().spawn(move || {
                published.incoming().flatten().for_each(|outside| drop(join(outside, port)))
            })?),
            None => send(run, port, &connect(port).iter().map(AsFd::as_fd).collect::<Vec<_>>())?,
        }
    }
}

fn connect(port: u16) -> io::Result<TcpStream> {
    let to = |address: SocketAddr| TcpStream::connect_timeout(&address, Duration::from_secs(1));
    to((Ipv4Addr::LOCALHOST, port).into()).or_else(|_| to((Ipv6Addr::LOCALHOST, port).into()))
}

fn join(outside: TcpStream, port: u16) -> io::Result<()> {
    let inside = connect(port)?;
    for (from, to) in [(outside.try_clone()?, inside.try_clone()?), (inside, outside)] {
        to.set_nodelay(true)?;
        thread::Builder::new()
            .stack_size(128 << 10)
            .spawn(move || (io::copy(&mut &from, &mut &to), to.shutdown(Shutdown::Write)))?;
    }
    Ok(())
}

/// A message is a port, with any sockets.
fn send(peer: &UnixStream, port: u16, sockets: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    if !sockets.is_empty() && !attached.push(SendAncillaryMessage::ScmRights(sockets)) {
        return Err(io::Error::other("too many ports"));
    }
    Ok(rustix::io::retry_on_intr(|| {
        rustix::net::sendmsg(peer, &[IoSlice::new(&port.to_be_bytes())], &mut attached, SendFlags::NOSIGNAL)
    })
    .map(drop)?)
}

fn receive(peer: &UnixStream) -> io::Result<(u16, Vec<OwnedFd>)> {
    let (mut port, mut space) = ([0; 2], [MaybeUninit::uninit(); SPACE]);
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    if rustix::io::retry_on_intr(|| {
        rustix::net::recvmsg(peer, &mut [IoSliceMut::new(&mut port)], &mut attached, RecvFlags::CMSG_CLOEXEC)
    })?
    .bytes
        != port.len()
    {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let sockets = attached.drain().filter_map(|message| {
        if let RecvAncillaryMessage::ScmRights(sockets) = message { Some(sockets) } else { None }
    });
    Ok((u16::from_be_bytes(port), sockets.flatten().collect()))
}

const SPACE: usize = rustix::cmsg_space!(ScmRights(250));
