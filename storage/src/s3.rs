//! The URLs, client settings and error messages of S3. Settings and credentials come from the app's `AWS_` variables.

use crate::object::{ObjectFileSystem, RETRY_TIMEOUT};
use firesteel_protocol::{get_host_name, sanitize_text};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Setting};
use object_store::path::Path as Key;
use object_store::{BackoffConfig, ClientConfigKey, RetryConfig};
use std::{env, io, path::PathBuf, sync::Arc, time::Duration};

const CREDENTIAL_VARIABLES: [&str; 3] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];
const MAX_ERROR_CHARS: usize = 400;

/// The location of an object, or of a directory of objects.
pub(crate) struct S3Url<'a> {
    bucket: &'a str,
    key: Key,
}

impl<'a> S3Url<'a> {
    /// Parses the part of a URL that follows `s3://`. Empty components of the key are dropped.
    pub fn parse(bucket_and_key: &'a str) -> io::Result<Self> {
        let (bucket, key) = bucket_and_key.split_once('/').unwrap_or((bucket_and_key, ""));
        if bucket.is_empty()
            || !bucket.chars().all(|character| character.is_ascii_alphanumeric() || "-._".contains(character))
        {
            return Err(io::Error::other(
                "the URL has no valid bucket name; write s3://BUCKET/KEY, and pass credentials in AWS_ variables",
            ));
        }
        let key = Vec::from_iter(key.split('/').filter(|component| !component.is_empty())).join("/");
        Ok(Self { bucket, key: Key::parse(key).map_err(io::Error::other)? })
    }

    pub fn format_root(&self) -> PathBuf {
        format!("s3://{}/", self.bucket).into()
    }

    pub fn to_path(&self) -> PathBuf {
        self.format_root().join(self.key.as_ref())
    }

    /// Creates a client for this URL's bucket. Sends no request.
    pub fn create_file_system(&self) -> io::Result<ObjectFileSystem> {
        let backoff = BackoffConfig { max_backoff: Duration::from_secs(2), ..BackoffConfig::default() };
        let retries = RetryConfig { backoff, max_retries: usize::MAX, retry_timeout: RETRY_TIMEOUT };
        let mut builder = AmazonS3Builder::from_env().with_bucket_name(self.bucket).with_retry(retries);
        // Otherwise the library would query the host's metadata service, whose credentials are not the submitter's.
        if !has_credentials() {
            builder = builder.with_skip_signature(true);
        }
        let endpoint = builder.get_config_value(&Setting::S3Endpoint).or(builder.get_config_value(&Setting::Endpoint));
        if endpoint.as_ref().is_some_and(|endpoint| !endpoint.contains("://")) {
            return Err(io::Error::other("AWS_ENDPOINT_URL is not a URL; start it with https:// or http://"));
        } else if endpoint.is_some_and(|endpoint| endpoint.starts_with("http://")) {
            // Loading the system's certificates would take longer than a small job.
            builder = builder
                .with_allow_http(true)
                .with_config(Setting::Client(ClientConfigKey::NoSystemCertificates), "true");
        }
        let store = Arc::new(builder.build().map_err(convert_error)?);
        Ok(ObjectFileSystem { root: self.format_root(), store, convert_error })
    }
}

fn has_credentials() -> bool {
    CREDENTIAL_VARIABLES[..2].iter().any(|name| env::var_os(name).is_some_and(|value| !value.is_empty()))
}

/// Converts `error` to a one-line message with a hint.
fn convert_error(error: object_store::Error) -> io::Error {
    use object_store::Error::{InvalidPath, PermissionDenied, Unauthenticated};
    let hint = match error {
        PermissionDenied { .. } | Unauthenticated { .. } if has_credentials() => {
            "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and their permissions"
        }
        PermissionDenied { .. } | Unauthenticated { .. } => {
            "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY where you submit"
        }
        InvalidPath { .. } => "a key in this directory has a control character or an empty component; rename it",
        _ => "check the bucket's name, AWS_ENDPOINT_URL and AWS_REGION",
    };
    let cause = sanitize_text(&format_root_cause(&error), MAX_ERROR_CHARS);
    io::Error::other(format!("the object store failed on host {} ({cause}); {hint}", get_host_name()))
}

/// Returns the code and message of the server's response, or the innermost cause if there is none. Credentials are
/// redacted, because a server's error may quote them.
fn format_root_cause(error: &object_store::Error) -> String {
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    let mut root_message = causes.last().map_or_default(ToString::to_string);
    let secrets = CREDENTIAL_VARIABLES.iter().filter_map(|name| env::var(name).ok());
    for secret in secrets.filter(|secret| !secret.is_empty()) {
        root_message = root_message.replace(&secret, "(hidden)");
    }
    let find_xml_field = |name: &str| Some(root_message.split_once(&format!("<{name}>"))?.1.split_once('<')?.0);
    match find_xml_field("Code").zip(find_xml_field("Message")) {
        Some((code, message)) => format!("{code}: {message}"),
        None => root_message,
    }
}
