//! The ports that have a URL.

use super::Draft;
use crate::{
    limits,
    model::{Code, Preview, Result},
};

impl Draft {
    /// An endpoint that has a token keeps it.
    pub(super) fn open_preview(&mut self, preview: Preview) -> Result<()> {
        let previews = &mut self.record.previews;
        if let Some(known) = previews.iter_mut().find(|known| known.endpoint == preview.endpoint) {
            known.keep_host = preview.keep_host;
        } else if previews.len() < limits::PREVIEWS {
            previews.push(preview);
        } else {
            return Err(Code::LimitExceeded.error(format_args!(
                "the session has {} previews, which is the limit; end some with `berth preview --revoke`",
                limits::PREVIEWS
            )));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{protocol::Secret, session::tests::record};

    #[test]
    fn at_the_limit_a_new_port_is_refused_and_a_known_one_keeps_its_token() {
        let mut draft = Draft::new(record(), jiff::Timestamp::UNIX_EPOCH);
        let mut open = |port: usize, token: &str| {
            let endpoint = port.to_string().parse().unwrap();
            draft.open_preview(Preview { endpoint, token: Secret::new(token), keep_host: false })
        };
        (1..=limits::PREVIEWS).for_each(|port| open(port, "first").unwrap());
        assert_eq!(open(limits::PREVIEWS + 1, "late").unwrap_err().code, Code::LimitExceeded);
        open(1, "second").unwrap();
        assert!(draft.record.previews.iter().all(|preview| preview.token.expose() == "first"));
    }
}
