//! A worker's live events.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use async_trait::async_trait;
use berth_actors::{
    limits::EVENT_BYTES,
    model::{Error, Result},
    ports::{Batch, Feed},
};
use bytes::Bytes;
use eventsource_client::{Client, ClientBuilder, ReconnectOptions, SSE};
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use launchdarkly_sdk_transport::{ByteStream, HttpTransport, ResponseFuture, TransportError};

use super::{
    dial::{self, Dialer},
    salvage, unavailable,
};
use crate::wire::{Ack, BATCH_BYTES, route};

const FRAME_BYTES: usize = EVENT_BYTES + 2 * BATCH_BYTES;

pub struct WorkerFeed(pub Arc<Dialer>);

#[async_trait]
impl Feed for WorkerFeed {
    fn follow(&self, after: u64) -> BoxStream<'static, Result<Batch>> {
        let unframed = Arc::new(AtomicUsize::new(0));
        let frames = ClientBuilder::for_url(&dial::url(route::EVENTS))
            .expect("the route is a valid URL")
            .last_event_id(after.to_string())
            .reconnect(ReconnectOptions::reconnect(false).build())
            .redirect_limit(0)
            .build_with_transport(Transport { dialer: self.0.clone(), unframed: unframed.clone() })
            .stream();
        // The first error is the end: left to itself, the client would read on after some of them.
        Box::pin(stream::unfold(Some((frames, unframed)), move |state| async move {
            let (mut frames, unframed) = state?;
            let batch = loop {
                match frames.next().await? {
                    Ok(SSE::Comment(_)) => {}
                    Ok(SSE::Connected(_)) => break Batch::default(),
                    Ok(SSE::Event(frame)) => {
                        unframed.store(0, Relaxed);
                        break decode(&frame.data, after);
                    }
                    Err(error) => return Some((Err(explain(&error)), None)),
                }
            };
            Some((Ok(batch), Some((frames, unframed))))
        }))
    }

    async fn acknowledge(&self, seq: u64) -> Result<()> {
        self.0.tell(route::ACK, &Ack { seq }).await
    }

    fn salvage(&self, after: u64) -> BoxStream<'static, Result<Batch>> {
        salvage::read(self.0.run_dir.clone(), after)
    }
}

/// A damaged line is left out, and shows as a jump in `seq`. An error would only bring it back for ever.
fn decode(lines: &str, after: u64) -> Batch {
    let mut batch = Batch::default();
    for line in lines.lines() {
        let _ = salvage::add_line(&mut batch, line.as_bytes(), after);
    }
    batch
}

fn explain(error: &eventsource_client::Error) -> Error {
    match error {
        eventsource_client::Error::Transport(cause) => {
            cause.inner().downcast_ref::<Error>().cloned().unwrap_or_else(|| unavailable(cause.inner()))
        }
        eventsource_client::Error::Eof | eventsource_client::Error::UnexpectedEof => {
            unavailable("it closed its event stream")
        }
        _ => unavailable(error),
    }
}

#[derive(Clone)]
struct Transport {
    dialer: Arc<Dialer>,
    /// Bytes since the last whole frame, which the parser would hold without limit.
    unframed: Arc<AtomicUsize>,
}

impl HttpTransport for Transport {
    fn request(&self, request: http::Request<Option<Bytes>>) -> ResponseFuture {
        let Self { dialer, unframed } = self.clone();
        Box::pin(async move {
            let get = |client: &reqwest::Client| {
                client.get(request.uri().to_string()).headers(request.headers().clone())
            };
            let response =
                dialer.send(get).await.map_err(|failure| TransportError::new(Error::from(failure)))?;
            let body: ByteStream = Box::pin(response.bytes_stream().map(move |chunk| {
                let chunk = chunk.map_err(TransportError::new)?;
                if unframed.fetch_add(chunk.len(), Relaxed) > FRAME_BYTES {
                    return Err(TransportError::new(io::Error::other("an event is too large")));
                }
                Ok(chunk)
            }));
            Ok(http::Response::new(body))
        })
    }
}
