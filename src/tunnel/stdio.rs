//! A tunnel on a process's stdin and stdout, for a container that has no worker.
//!
//! The process prints one line, which is empty if it has connected and is the reason if not.

use std::{
    fs::File,
    io::{self, Read, Write},
    net::{Ipv4Addr, Ipv6Addr, TcpStream},
    os::fd::AsFd,
    process::ExitCode,
};

use berth_actors::model::{Code, Result};
use tokio::io::AsyncRead;

use super::unreachable;
use crate::{gateway::read_until, layout::inside, wire};

const VERDICT_BYTES: usize = 1000;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A port on this container's loopback
    port: u16,
}

pub fn command_line(port: u16) -> Vec<String> {
    vec![inside::BINARY.into(), "tunnel".into(), port.to_string()]
}

/// Reads the first line that the process prints. All that follows is the server's.
pub async fn await_connection(output: &mut (impl AsyncRead + Unpin)) -> Result<()> {
    match read_until(output, "\n", VERDICT_BYTES).await.unwrap_or_default().as_str() {
        "\n" => Ok(()),
        "" => Err(Code::UpstreamUnavailable.error("the tunnel into its container did not start")),
        reason => Err(Code::UpstreamUnavailable.error(wire::one_line(reason))),
    }
}

pub fn run(Args { port }: Args) -> ExitCode {
    let Err(error) = carry(port) else { return ExitCode::SUCCESS };
    let _ = writeln!(io::stdout(), "{}", unreachable(port, &error));
    ExitCode::FAILURE
}

/// It ends when either side does, so that none is left behind in the container.
fn carry(port: u16) -> io::Result<()> {
    let server = TcpStream::connect((Ipv4Addr::LOCALHOST, port))
        .or_else(|error| TcpStream::connect((Ipv6Addr::LOCALHOST, port)).map_err(|_| error))?;
    server.set_nodelay(true)?;
    let to_server = server.try_clone()?;
    // The standard handle would hold back all that follows the last newline.
    let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    output.write_all(b"\n")?;
    std::thread::Builder::new().spawn(move || {
        // A server that stops reading may still be answering.
        pour(io::stdin(), to_server);
        pour(io::stdin(), io::sink());
        std::process::exit(0)
    })?;
    pour(server, output);
    Ok(())
}

/// `io::copy` would splice, which keeps a pipe locked while it waits for the socket.
fn pour(mut from: impl Read, mut to: impl Write) {
    let mut piece = vec![0; 64 << 10];
    while let Ok(length @ 1..) = from.read(&mut piece)
        && to.write_all(&piece[..length]).is_ok()
    {}
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz::{assert_one_short_line, cases};

    #[tokio::test]
    async fn a_fuzzed_first_line_connects_only_if_empty_and_takes_none_of_the_servers_bytes() {
        for case in cases(&["\nHTTP/1.1 200 OK\r\n", "nothing listens on port 80\n"], &[], 2000) {
            let mut output = &case[..];
            match await_connection(&mut output).await {
                Ok(()) => assert_eq!(case.strip_prefix(b"\n"), Some(output)),
                Err(error) => {
                    assert!(!case.starts_with(b"\n") && case.len() - output.len() <= VERDICT_BYTES);
                    assert_one_short_line(&error.message);
                }
            }
        }
    }
}
