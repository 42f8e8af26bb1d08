//! A TCP proxy on loopback in front of a master. It records what clients send, and can close their connections.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

#[derive(Default)]
struct Traffic {
    clients: Vec<TcpStream>,
    request_text: String,
}

pub struct Proxy {
    pub address: String,
    traffic: Arc<Mutex<Traffic>>,
}

impl Proxy {
    pub fn start(master_address: String) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { address: listener.local_addr().unwrap().to_string(), traffic: Arc::default() };
        let traffic = proxy.traffic.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let _ = forward(client, &master_address, traffic.clone());
            }
        });
        proxy
    }

    pub fn close_connections(&self) {
        for client in self.traffic.lock().unwrap().clients.drain(..) {
            let _ = client.shutdown(Shutdown::Both);
        }
    }

    /// Returns the bearer token of the first request for `path`.
    pub fn find_token(&self, path: &str) -> Option<String> {
        let traffic = self.traffic.lock().unwrap();
        let request = traffic.request_text.split_once(path)?.1;
        Some(request.split_once("Bearer ")?.1.split_once('\r')?.0.into())
    }
}

fn forward(mut client: TcpStream, master_address: &str, traffic: Arc<Mutex<Traffic>>) -> io::Result<()> {
    let mut master = TcpStream::connect(master_address)?;
    let mut response_reader = master.try_clone()?;
    let mut response_writer = client.try_clone()?;
    traffic.lock().unwrap().clients.push(client.try_clone()?);
    thread::spawn(move || {
        let _ = io::copy(&mut response_reader, &mut response_writer);
        response_writer.shutdown(Shutdown::Both)
    });
    thread::spawn(move || {
        let mut buffer = [0; 1 << 16];
        while let Ok(byte_count @ 1..) = client.read(&mut buffer) {
            traffic.lock().unwrap().request_text += &String::from_utf8_lossy(&buffer[..byte_count]);
            master.write_all(&buffer[..byte_count])?;
        }
        master.shutdown(Shutdown::Both)
    });
    Ok(())
}
