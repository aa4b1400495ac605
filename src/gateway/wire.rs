//! What a relay and a gateway say to each other. Either may be of an earlier build, so this never changes.
//!
//! The relay sends the line `<session> <secret>`. What follows is one HTTP proxy request and its response.

use std::{fmt::Display, future::poll_fn, io, mem::MaybeUninit, pin::Pin, time::Duration};

use berth_actors::{model::SessionId, network::Destination};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};

use super::Pass;

/// How long a client that has its answer may go on sending.
pub const LINGER: Duration = Duration::from_secs(5);
const REFUSED: &str = "Berth refused ";
const PIECE_BYTES: usize = 64 << 10;

pub fn greeting(pass: &Pass) -> String {
    format!("{} {}\n", pass.session, pass.secret)
}

pub async fn read_greeting(from: &mut (impl AsyncRead + Unpin)) -> Option<(SessionId, String)> {
    let line = read_until(from, "\n", 128).await.ok()?;
    let (session, secret) = line.strip_suffix('\n')?.split_once(' ')?;
    Some((session.parse().ok()?, secret.into()))
}

/// The reason in a 403's status line, which is all that a client shows of a failed CONNECT.
pub fn refusal(destination: &Destination, reason: impl Display) -> String {
    format!("{REFUSED}{destination}: {reason}")
}

/// The destination and the reason, if a response begins with Berth's own refusal.
pub fn parse_refusal(response: &str) -> Option<(&str, &str)> {
    let (_version, status) = response.lines().next()?.split_once(' ')?;
    status.strip_prefix("403 ")?.strip_prefix(REFUSED)?.split_once(": ")
}

/// Reads not one byte past `end`. It stops early at the limit or the end of the stream.
pub async fn read_until(from: &mut (impl AsyncRead + Unpin), end: &str, limit: usize) -> io::Result<String> {
    let (mut text, mut byte) = (Vec::new(), [0]);
    while !text.ends_with(end.as_bytes()) && text.len() < limit && from.read(&mut byte).await? == 1 {
        text.extend(byte);
    }
    Ok(String::from_utf8_lossy(&text).into_owned())
}

/// The next bytes, or none at the end. Unlike `read`, it holds no buffer while it waits.
pub async fn read_piece(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    poll_fn(|cx| {
        let mut space = [MaybeUninit::uninit(); PIECE_BYTES];
        let mut piece = ReadBuf::uninit(&mut space);
        Pin::new(&mut *from).poll_read(cx, &mut piece).map_ok(|()| piece.filled().to_vec())
    })
    .await
}

/// Copies both ways until both have ended, and shows `first_answer` the first bytes that the server sends.
pub async fn splice(
    client: impl AsyncRead + AsyncWrite,
    server: impl AsyncRead + AsyncWrite,
    first_answer: impl FnOnce(&[u8]),
) -> io::Result<()> {
    let (mut from_client, mut to_client) = tokio::io::split(client);
    let (mut from_server, mut to_server) = tokio::io::split(server);
    let up = async {
        // A server that stops reading may still have answered, and a close with unread input would lose that.
        let mut reading = true;
        while let piece @ [_, ..] = &read_piece(&mut from_client).await?[..] {
            reading = reading && to_server.write_all(piece).await.is_ok();
            if !reading {
                return tokio::time::timeout(LINGER, drain(&mut from_client)).await?;
            }
        }
        let _ = to_server.shutdown().await;
        Ok(())
    };
    let down = async {
        let mut first_answer = Some(first_answer);
        while let Ok(piece @ [_, ..]) = read_piece(&mut from_server).await.as_deref() {
            if let Some(show) = first_answer.take() {
                show(piece);
            }
            to_client.write_all(piece).await?;
        }
        to_client.shutdown().await
    };
    tokio::try_join!(up, down).map(drop)
}

pub async fn drain(from: &mut (impl AsyncRead + Unpin)) -> io::Result<()> {
    while !read_piece(from).await?.is_empty() {}
    Ok(())
}
