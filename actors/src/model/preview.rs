//! A port that can be reached from a browser.

use std::{fmt, num::NonZeroU16, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Code, Error};
use crate::protocol::Secret;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Preview {
    pub endpoint: Endpoint,
    /// Random, so that it says nothing of any other preview's.
    pub token: Secret,
    pub keep_host: bool,
}

/// `[SERVICE:]PORT`: a port of the session itself, or of one of its services.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
pub struct Endpoint {
    pub service: Option<String>,
    pub port: NonZeroU16,
}

impl Preview {
    /// The first part of its host name. The port is there for people to read.
    pub fn label(&self) -> String {
        format!("{}-{}", self.endpoint.port, self.token.expose())
    }
}

impl FromStr for Endpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (service, port) = text.split_once(':').map_or((None, text), |(name, port)| (Some(name), port));
        let is_name = |name: &str| {
            (1..=128).contains(&name.len())
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
        };
        match port.parse() {
            Ok(port) if service.is_none_or(is_name) => Ok(Self { service: service.map(Into::into), port }),
            _ => {
                let text: String = text.chars().take(80).collect();
                Err(Code::InvalidRequest.error(format_args!(
                    "{text:?} is not a port; write one from 1 to 65535, like 3000, or web:3000 for a service"
                )))
            }
        }
    }
}

impl TryFrom<String> for Endpoint {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<Endpoint> for String {
    fn from(endpoint: Endpoint) -> Self {
        endpoint.to_string()
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.service {
            Some(service) => write!(formatter, "{service}:{}", self.port),
            None => self.port.fmt(formatter),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_is_a_port_with_or_without_a_service() {
        for text in ["1", "65535", "web:80", "my_db-2.x:5432"] {
            assert_eq!(text.parse::<Endpoint>().unwrap().to_string(), text);
        }
        for text in ["", "0", "65536", "web", "web:", ":80", "a:b:80", "a b:80", "http://web:80", "<b>:80"] {
            assert_eq!(text.parse::<Endpoint>().unwrap_err().code, Code::InvalidRequest, "{text:?}");
        }
    }
}
