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
