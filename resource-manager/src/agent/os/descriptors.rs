//! Passes file descriptors to another process, as one message on a UNIX socket. A call blocks only if its socket does.

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

const MAX_DESCRIPTORS: usize = 3;
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));

pub fn send_descriptors<const COUNT: usize>(socket: impl AsFd, descriptors: &[OwnedFd; COUNT]) -> io::Result<()> {
    const { assert!(COUNT <= MAX_DESCRIPTORS) };
    let borrowed = descriptors.each_ref().map(AsFd::as_fd);
    let mut control_buffer = [MaybeUninit::uninit(); CONTROL_BYTES];
    let mut control = SendAncillaryBuffer::new(&mut control_buffer);
    control.push(SendAncillaryMessage::ScmRights(&borrowed));
    sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::empty())?;
    Ok(())
}

/// Receives the `COUNT` descriptors of one message, and sets `FD_CLOEXEC` on them.
pub fn receive_descriptors<const COUNT: usize>(socket: impl AsFd) -> io::Result<[OwnedFd; COUNT]> {
    let mut control_buffer = [MaybeUninit::uninit(); CONTROL_BYTES];
    let mut control = RecvAncillaryBuffer::new(&mut control_buffer);
    if recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let received = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(descriptors)) => Vec::from_iter(descriptors),
        _ => Vec::new(),
    };
    // The kernel drops the descriptors that would exceed the receiver's limit.
    received.try_into().map_err(|_| io::Error::other("cannot receive file descriptors: too many open files"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;
    use std::os::unix::net::UnixStream;

    #[test]
    fn descriptors_arrive_in_order_until_socket_is_closed() {
        let (sender, receiver) = UnixStream::pair().unwrap();
        let (pipe_reader, pipe_writer) = io::pipe().unwrap();
        send_descriptors(&sender, &[pipe_reader.into(), pipe_writer.into()]).unwrap();
        drop(sender);
        let [pipe_reader, pipe_writer] = receive_descriptors(&receiver).unwrap();
        io::PipeWriter::from(pipe_writer).write_all(b"text").unwrap();
        assert_eq!(io::read_to_string(io::PipeReader::from(pipe_reader)).unwrap(), "text");
        assert_eq!(receive_descriptors::<1>(&receiver).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }
}
