//! Finding an image, and loading or pulling one that is absent.

use std::{collections::HashMap, path::Path, sync::Arc, time::Duration};

use berth_actors::{
    model::{Code, ImageId, Progress, ProgressSink, Result, User},
    settings::HOST_IMAGE,
};
use bollard::{
    Docker,
    models::{CreateImageInfo, ImageInspect, ProgressDetail},
    query_parameters::{CreateImageOptions, ImportImageOptions, InspectImageOptions},
};
use futures_util::TryStreamExt;
use tokio::sync::Mutex;

use super::{
    client::{Client, call},
    credentials,
    errors::{Failure, found},
    host_image::{HostImage, HostLayout},
    reference::{Reference, malformed},
};

/// A pull may take any time, so long as it shows signs of life.
const STALL_DEADLINE: Duration = Duration::from_secs(120);

pub struct Images {
    client: Arc<Client>,
    /// Lets a burst of first sessions load the `host` image once.
    loading: Mutex<()>,
}

impl Images {
    pub fn new(client: Arc<Client>) -> Self {
        Self { client, loading: Mutex::default() }
    }

    pub async fn find(&self, name: &str, user: User) -> Result<Option<ImageId>> {
        if name == HOST_IMAGE {
            return self.id_of(&host_image(user).tag).await;
        }
        self.id_of(Reference::parse(name)?.as_str()).await
    }

    pub async fn obtain(&self, name: &str, user: User, progress: &ProgressSink) -> Result<ImageId> {
        if let Some(id) = self.find(name, user).await? {
            return Ok(id);
        }
        if name == HOST_IMAGE {
            self.load(host_image(user)).await?;
        } else {
            self.pull(Reference::parse(name)?, progress).await?;
        }
        self.find(name, user).await?.ok_or_else(|| {
            Code::DockerFailed
                .error(format_args!("Docker lacks the image {name} right after fetching it: try again"))
        })
    }

    async fn id_of(&self, name: &str) -> Result<Option<ImageId>> {
        match found(inspect(&self.client.api().await?, name).await) {
            Err(failure) if failure.status() == Some(400) => Err(malformed(name)),
            reply => Ok(reply?.and_then(|image| image.id).map(ImageId)),
        }
    }

    async fn load(&self, image: HostImage) -> Result<()> {
        let _alone = self.loading.lock().await;
        if self.id_of(&image.tag).await?.is_none() {
            let api = self.client.api().await?;
            let options = ImportImageOptions { quiet: true, platform: None };
            let reports = api.import_image(options, bollard::body_full(image.into_archive().into()), None);
            call("load the host image", reports.try_collect::<Vec<_>>()).await?;
        }
        Ok(())
    }

    async fn pull(&self, reference: Reference<'_>, progress: &ProgressSink) -> Result<()> {
        let name = reference.pinned();
        if reference.is_id() {
            return Err(Code::UnknownImage.error(format_args!(
                "Docker has no image with the id {}: choose one from `docker images`",
                reference.as_str()
            )));
        }
        let registry = reference.registry();
        let unpullable = |reason: &str| {
            Code::UnknownImage.error(format_args!(
                "can't pull the image {name}: {reason}; check its name and that {registry} is reachable, and run \
                 `docker login` if it is private"
            ))
        };

        let api = self.client.api().await?;
        let options = CreateImageOptions { from_image: Some(name.clone()), ..Default::default() };
        let mut reports = api.create_image(Some(options), None, credentials::for_registry(registry).await);
        let mut layers = Layers::default();
        loop {
            progress.report(&layers.progress(&name));
            match tokio::time::timeout(STALL_DEADLINE, reports.try_next()).await {
                Ok(Ok(Some(report))) => layers.note(report),
                Ok(Ok(None)) => return Ok(()),
                Ok(Err(error)) => {
                    let failure = Failure::new("pull an image", error);
                    return Err(match failure.reason() {
                        Some(reason) if reason.starts_with("invalid reference format") => {
                            malformed(reference.as_str())
                        }
                        Some(reason) => unpullable(reason),
                        None => failure.into(),
                    });
                }
                Err(_) => return Err(unpullable(&format!("no progress for {} s", STALL_DEADLINE.as_secs()))),
            }
        }
    }
}

/// The paths at which the image asks for anonymous volumes.
pub async fn volumes(api: &Docker, image: &ImageId) -> Result<Vec<String>> {
    Ok(inspect(api, image.as_str()).await?.config.and_then(|config| config.volumes).unwrap_or_default())
}

/// Empty if the image names none.
pub async fn working_dir(api: &Docker, image: &ImageId) -> Result<String> {
    Ok(inspect(api, image.as_str()).await?.config.and_then(|config| config.working_dir).unwrap_or_default())
}

async fn inspect(api: &Docker, name: &str) -> Result<ImageInspect, Failure> {
    call("inspect an image", api.inspect_image(name, None::<InspectImageOptions>)).await
}

fn host_image(user: User) -> HostImage {
    HostImage::new(&HostLayout::survey(Path::new("/")), user)
}

/// The engine tells a layer's size only when it starts on it, so the total grows during a pull.
#[derive(Default)]
struct Layers(HashMap<String, Layer>);

#[derive(Default)]
struct Layer {
    downloaded: u64,
    size: u64,
}

impl Layers {
    fn note(&mut self, report: CreateImageInfo) {
        let (Some(id), Some(status)) = (report.id, report.status) else { return };
        let ProgressDetail { current, total } = report.progress_detail.unwrap_or_default();
        let bytes = |count: Option<i64>| count.and_then(|count| u64::try_from(count).ok()).unwrap_or(0);
        let layer = self.0.entry(id).or_default();
        match status.as_str() {
            "Downloading" => {
                layer.downloaded = layer.downloaded.max(bytes(current));
                layer.size = bytes(total).max(layer.downloaded);
            }
            "Download complete" | "Extracting" | "Pull complete" => layer.downloaded = layer.size,
            _ => {}
        }
    }

    fn progress(&self, name: &str) -> Progress {
        let sum = |part: fn(&Layer) -> u64| self.0.values().map(part).fold(0, u64::saturating_add);
        Progress {
            activity: format!("Pulling {name}"),
            done: sum(|layer| layer.downloaded),
            total: sum(|layer| layer.size),
            unit_is_bytes: true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn progress_sums_the_layers_and_never_goes_back() {
        let mut layers = Layers::default();
        for (id, status, current, total, expected) in [
            ("latest", "Pulling from a", None, None, (0, 0)),
            ("a", "Downloading", Some(10), Some(100), (10, 100)),
            ("b", "Downloading", Some(5), Some(50), (15, 150)),
            ("c", "Already exists", None, None, (15, 150)),
            ("a", "Download complete", None, None, (105, 150)),
            ("a", "Extracting", Some(1), Some(100), (105, 150)),
            ("b", "Downloading", Some(2), Some(50), (105, 150)),
            ("b", "Pull complete", None, None, (150, 150)),
        ] {
            layers.note(CreateImageInfo {
                id: Some(id.into()),
                status: Some(status.into()),
                progress_detail: Some(ProgressDetail { current, total }),
                ..Default::default()
            });
            let progress = layers.progress("a");
            assert_eq!((progress.done, progress.total), expected, "{id} {status}");
        }
    }
}
