//! Where an agent's keys come from. Nothing is kept, so a rotated key is used by the next turn.

use std::{
    env,
    fs::File,
    io::{self, Read},
    path::Path,
};

use async_trait::async_trait;
use berth_actors::{
    model::{Code, Result},
    ports::SecretSource,
    protocol::{Secret, Secrets},
    settings::Profile,
};
use rustix::fs::{Mode, OFlags};

use super::dotenv::{self, Mistake};

const FILE_BYTES: u64 = 512 << 10;

pub struct HostSecrets;

#[async_trait]
impl SecretSource for HostSecrets {
    async fn read(&self, profile: &Profile, names: &[String]) -> Result<Secrets> {
        if profile.env_file.is_none() && names.is_empty() {
            return Ok(Secrets::new());
        }
        let (profile, names) = (profile.clone(), names.to_vec());
        tokio::task::spawn_blocking(move || gather(&profile, &names, |name| env::var(name).ok()))
            .await
            .map_err(|error| Code::Internal.error(error))?
    }
}

fn gather(
    profile: &Profile,
    names: &[String],
    environment: impl Fn(&str) -> Option<String>,
) -> Result<Secrets> {
    let mut secrets = profile.env_file.as_deref().map(env_file).transpose()?.unwrap_or_default();
    let credentials = environment("CREDENTIALS_DIRECTORY");
    for name in names {
        let sources = [
            secrets.remove(name).map(|secret| secret.expose().to_owned()),
            profile.env.get(name).cloned(),
            credentials
                .as_ref()
                .map_or(Ok(None), |directory| credential(&Path::new(directory).join(name)))?,
            environment(name),
        ];
        // A blank one is a template's line that was never filled in.
        if let Some(value) =
            sources.iter().flatten().map(|value| value.trim()).find(|value| !value.is_empty())
        {
            secrets.insert(name.clone(), Secret::new(value));
        }
    }
    Ok(secrets)
}

fn env_file(path: &Path) -> Result<Secrets> {
    let bytes = read(path).map_err(|error| {
        Code::InvalidConfig.error(format_args!(
            "can't read the profile's env_file {path:?}: {error}; make it a file that the daemon's user can read"
        ))
    })?;
    let variables = dotenv::parse(&bytes).map_err(|Mistake { line, message }| {
        Code::InvalidConfig.error(format_args!("line {line} of the env_file {path:?}: {message}"))
    })?;
    Ok(variables.into_iter().map(|(name, value)| (name, Secret::new(value))).collect())
}

fn credential(path: &Path) -> Result<Option<String>> {
    match read(path) {
        Ok(bytes) => Ok(Some(encoding_rs::UTF_8.decode(&bytes).0.into_owned())),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Code::InvalidConfig.error(format_args!(
            "can't read the credential {path:?}: {error}; check the unit's LoadCredential"
        ))),
    }
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    // A FIFO would block the open.
    let file = File::from(rustix::fs::open(path, OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?);
    let found = file.metadata()?;
    if !found.is_file() || found.len() > FILE_BYTES {
        return Err(io::Error::other("it is not a plain file of at most 512 KiB"));
    }
    let mut bytes = Vec::new();
    file.take(FILE_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_env_file_beats_a_credential_which_beats_the_environment() {
        let directory = tempfile::tempdir().unwrap();
        for (name, text) in
            [("env", "A=file\nB=\nEXTRA=file"), ("A", "unit"), ("B", "unit\n"), ("OTHER", "unit")]
        {
            fs::write(directory.path().join(name), text).unwrap();
        }
        let profile = Profile { env_file: Some(directory.path().join("env")), ..Profile::default() };
        let environment = |name: &str| match name {
            "CREDENTIALS_DIRECTORY" => directory.path().to_str().map(Into::into),
            _ => (name != "D").then(|| "daemon".into()),
        };
        let secrets = gather(&profile, &["A", "B", "C", "D"].map(Into::into), environment).unwrap();
        let found: Vec<_> = secrets.iter().map(|(name, value)| (name.as_str(), value.expose())).collect();
        assert_eq!(found, [("A", "file"), ("B", "unit"), ("C", "daemon"), ("EXTRA", "file")]);
        assert!(!format!("{secrets:?}").contains("file"));
    }
}
