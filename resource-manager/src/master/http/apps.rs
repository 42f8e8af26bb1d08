//! Routes under `/api/apps` and `/api/programs`.

use super::agent_auth::AgentAuth;
use super::body_limits::{MAX_SUBMISSION_BYTES, is_multipart_form};
use super::{Master, ResolvedAppId, parse_json_body};
use crate::agent_protocol::StdinSource;
use crate::master::state::{Caller, MAX_FILES};
use crate::programs::UploadTooLarge;
use crate::web::ApiError;
use axum::Json;
use axum::body::Body;
use axum::extract::{FromRequest, Multipart, Path, Query, Request};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use firesteel_protocol::api::{self, Submission};
use firesteel_protocol::config::{Config, ConfigError, parse_config_entry, resolve_config_variable};
use firesteel_protocol::{AppId, ProgramHash};
use serde::Deserialize;
use std::path::PathBuf;

/// Submit an app
#[utoipa::path(
    post, path = "/api/apps", tag = "Apps", operation_id = "submit",
    request_body(content((Submission = "application/json"), (Form = "multipart/form-data"))),
    responses((status = 201, description = "The app, once it is stored", body = api::App))
)]
pub async fn submit_app(master: Master, caller: Caller, request: Request) -> Result<Response, ApiError> {
    let mut submission = if is_multipart_form(request.headers()) {
        read_form(&master, &caller, Multipart::from_request(request, &()).await.map_err(ApiError::bad_request)?).await?
    } else {
        parse_json_body(&Bytes::from_request(request, &()).await.map_err(|_| submission_too_large_error())?)?
    };
    for hash in submission.program.iter().chain(submission.files.values()).chain(&submission.stdin_upload) {
        find_own_upload(&master, &caller, hash).map_err(|ApiError(_, message)| ApiError::bad_request(message))?;
    }
    move_conf_to_environment(&mut submission).map_err(ApiError::bad_request)?;
    let stdin = take_stdin_source(&master, &caller, &mut submission).await?;
    let id = master.commit_proposal(|cluster| cluster.propose_submission(&caller, submission, stdin))?;
    Ok((StatusCode::CREATED, [(header::LOCATION, format!("/api/apps/{id}"))], describe_app(&master, &caller, &id)?)
        .into_response())
}

/// Converts the settings in `conf` to the environment variables that the app reads, and checks all such variables.
fn move_conf_to_environment(submission: &mut Submission) -> Result<(), ConfigError> {
    for (key, value) in std::mem::take(&mut submission.conf) {
        submission.environment.insert(resolve_config_variable(&key, &value)?, value);
    }
    Config::from_variables(&submission.environment)?;
    Ok(())
}

/// Moves the stdin fields out of `submission`. Inline text is stored as an upload, which keeps it out of the app's
/// record.
async fn take_stdin_source(
    master: &Master,
    caller: &Caller,
    submission: &mut Submission,
) -> Result<Option<StdinSource>, ApiError> {
    match (submission.stdin.take(), submission.stdin_upload.take(), submission.stream_stdin) {
        (None, None, is_stream) => Ok(is_stream.then_some(StdinSource::Stream)),
        (None, Some(hash), false) => Ok(Some(StdinSource::Upload(hash))),
        (Some(text), None, false) => {
            let content = futures_util::stream::iter([std::io::Result::Ok(text.into())]);
            Ok(Some(StdinSource::Upload(
                master.store_program(&caller.tenant, content).await.map_err(convert_upload_error)?,
            )))
        }
        _ => Err(ApiError::bad_request("give only one of stdin, stdin_upload and stream_stdin")),
    }
}

fn submission_too_large_error() -> ApiError {
    ApiError(
        StatusCode::PAYLOAD_TOO_LARGE,
        "a submission is limited to 4 MiB, excluding its program; pass a file's path instead".into(),
    )
}

/// A submission as a multipart form, such as `curl -F` sends.
#[derive(utoipa::ToSchema)]
#[expect(dead_code, reason = "this type only describes the form in the OpenAPI document")]
struct Form {
    /// A file to upload and run, or the name of a program that is installed on the agents.
    #[schema(content_media_type = "application/octet-stream")]
    program: String,
    arg: Option<Vec<String>>,
    /// Files to distribute with the app. Each appears under its name in the working directory.
    file: Option<Vec<String>>,
    name: Option<String>,
    tenant: Option<String>,
    folder: Option<String>,
    cpus: Option<f64>,
    mem: Option<String>,
    retries: Option<u32>,
    /// Settings of the engine, each as `KEY=VALUE`.
    conf: Option<Vec<String>>,
    /// The umask, in octal.
    umask: Option<String>,
    /// A file or text that the program reads from stdin.
    stdin: Option<String>,
    stream_stdin: Option<bool>,
}

async fn read_form(master: &Master, caller: &Caller, mut form: Multipart) -> Result<Submission, ApiError> {
    let mut submission = Submission { command: vec![String::new()], ..Submission::default() };
    let mut text_bytes = 0;
    while let Some(mut field) = form.next_field().await.map_err(ApiError::bad_request)? {
        let name = field.name().unwrap_or_default().to_string();
        if let ("program", Some(file_name)) = (name.as_str(), field.file_name()) {
            submission.command[0] = file_name.into();
            submission.program = Some(master.store_program(&caller.tenant, field).await.map_err(convert_upload_error)?);
            continue;
        }
        if name == "stdin" {
            let hash = master.store_program(&caller.tenant, field).await.map_err(convert_upload_error)?;
            if submission.stdin_upload.replace(hash).is_some() {
                return Err(ApiError::bad_request("the form has two fields \"stdin\"; join them into one"));
            }
            continue;
        }
        if name == "file" {
            let missing_file_name_error =
                || ApiError::bad_request("the field \"file\" holds text; with curl, write -F file=@NAME");
            let file_name = field.file_name().ok_or_else(missing_file_name_error)?.to_string();
            let hash = master.store_program(&caller.tenant, field).await.map_err(convert_upload_error)?;
            if submission.files.insert(file_name.clone(), hash).is_some() {
                return Err(ApiError::bad_request(format!("two files are called {file_name:?}; rename one")));
            } else if submission.files.len() > MAX_FILES {
                // The submission will be rejected for its file count, so the remaining files need not be stored.
                break;
            }
            continue;
        }
        let mut value = Vec::new();
        while let Some(chunk) = field.chunk().await.map_err(ApiError::bad_request)? {
            value.extend(chunk);
            if text_bytes + value.len() > MAX_SUBMISSION_BYTES {
                return Err(submission_too_large_error());
            }
        }
        text_bytes += name.len() + value.len();
        let value =
            String::from_utf8(value).map_err(|_| ApiError::bad_request(format!("the field {name:?} is not UTF-8")))?;
        match name.as_str() {
            "program" => submission.command[0] = value,
            "arg" => submission.command.push(value),
            "name" => submission.name = Some(value),
            "tenant" => submission.tenant = Some(value),
            "folder" => submission.working_directory = Some(value),
            "cpus" => submission.cpus = Some(value.parse().map_err(ApiError::bad_request)?),
            "mem" => submission.mem = Some(value.parse().map_err(ApiError::bad_request)?),
            "conf" => {
                let (key, value) = parse_config_entry(&value).map_err(ApiError::bad_request)?;
                submission.conf.insert(key, value);
            }
            "umask" => submission.umask = Some(value.try_into().map_err(ApiError::bad_request)?),
            "stream_stdin" => {
                let invalid_boolean_error =
                    |_| ApiError::bad_request(format!("stream_stdin is {value:?}; give true or false"));
                submission.stream_stdin = value.parse().map_err(invalid_boolean_error)?;
            }
            "retries" => {
                let invalid_count_error =
                    |_| ApiError::bad_request(format!("retries is {value:?}; give a whole number"));
                submission.retries = value.trim().parse().map_err(invalid_count_error)?;
            }
            _ => {
                let valid_fields =
                    "program, arg, file, name, tenant, folder, cpus, mem, retries, conf, umask, stdin and stream_stdin";
                return Err(ApiError::bad_request(format!(
                    "the form has a field {name:?}; the fields are {valid_fields}"
                )));
            }
        }
    }
    Ok(submission)
}

fn describe_app(master: &Master, caller: &Caller, id: &AppId) -> Result<Json<api::App>, ApiError> {
    master.lock().describe_app_in_detail(caller, id).map(Json)
}

#[derive(Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
pub struct GetAppOptions {
    /// Respond only after the app has ended.
    #[serde(default)]
    wait: bool,
}

/// Describe an app
#[utoipa::path(
    get, path = "/api/apps/{id}", tag = "Apps", operation_id = "app",
    params(("id" = String, Path, description = "The app's id, or a prefix of it"), GetAppOptions),
    responses((status = 200, description = "The app", body = api::App))
)]
pub async fn get_app(
    master: Master,
    caller: Caller,
    options: Query<GetAppOptions>,
    ResolvedAppId(id): ResolvedAppId,
) -> Result<Json<api::App>, ApiError> {
    if options.wait {
        master.wait_until_ended(&id).await?;
    }
    describe_app(&master, &caller, &id)
}

/// Kill an app
#[utoipa::path(
    delete, path = "/api/apps/{id}", tag = "Apps", operation_id = "kill",
    params(("id" = String, Path, description = "The app's id, or a prefix of it")),
    responses((status = 200, description = "The app, once it has ended", body = api::App))
)]
pub async fn kill_app(
    master: Master,
    caller: Caller,
    ResolvedAppId(id): ResolvedAppId,
) -> Result<Json<api::App>, ApiError> {
    master.kill_app(&caller, &id)?;
    master.wait_until_ended(&id).await?;
    describe_app(&master, &caller, &id)
}

fn missing_upload_error(hash: &ProgramHash) -> ApiError {
    ApiError::not_found(format!("the master has no program {hash}; PUT it to /api/programs/{hash}"))
}

/// Returns the path of upload `hash`. Another tenant's upload is reported as missing, so that the response does not
/// reveal that it exists.
fn find_own_upload(master: &Master, caller: &Caller, hash: &ProgramHash) -> Result<PathBuf, ApiError> {
    let is_own = master.read(|cluster| cluster.may_use_upload(&caller.tenant, hash));
    is_own.then(|| master.programs.find(hash)).flatten().ok_or_else(|| missing_upload_error(hash))
}

fn convert_upload_error(error: anyhow::Error) -> ApiError {
    let status = if error.is::<UploadTooLarge>() { StatusCode::PAYLOAD_TOO_LARGE } else { StatusCode::BAD_REQUEST };
    ApiError(status, format!("the upload was not stored: {error:#}"))
}

/// Check whether the master has a program
#[utoipa::path(
    head, path = "/api/programs/{hash}", tag = "Programs", operation_id = "has_program",
    params(("hash" = String, Path, description = "Its SHA-256")),
    responses((status = 200, description = "The master has the program"))
)]
pub async fn has_program(master: Master, caller: Caller, Path(hash): Path<ProgramHash>) -> Result<(), ApiError> {
    find_own_upload(&master, &caller, &hash).map(drop)
}

/// Upload a program
#[utoipa::path(
    put, path = "/api/programs/{hash}", tag = "Programs", operation_id = "upload",
    params(("hash" = String, Path, description = "Its SHA-256")), request_body(content_type = "application/octet-stream"),
    responses((status = 201, description = "Stored"))
)]
pub async fn upload_program(
    master: Master,
    caller: Caller,
    Path(hash): Path<ProgramHash>,
    body: Body,
) -> Result<StatusCode, ApiError> {
    let actual_hash =
        master.store_program(&caller.tenant, body.into_data_stream()).await.map_err(convert_upload_error)?;
    if actual_hash != hash {
        return Err(ApiError::bad_request(format!(
            "the program's SHA-256 is {actual_hash}, not {hash}; did it change while it was sent?"
        )));
    }
    Ok(StatusCode::CREATED)
}

/// Download a program, as agents do
#[utoipa::path(
    get, path = "/api/programs/{hash}", tag = "Programs", operation_id = "download",
    params(("hash" = String, Path, description = "Its SHA-256")),
    responses((status = 200, description = "Its bytes", content_type = "application/octet-stream"))
)]
pub async fn download_program(
    master: Master,
    agent: Result<AgentAuth, ApiError>,
    caller: Result<Caller, ApiError>,
    Path(hash): Path<ProgramHash>,
) -> Result<Response, ApiError> {
    match agent {
        Ok(AgentAuth(agent)) => master.read(|cluster| cluster.require_upload_used_on(&agent, &hash))?,
        Err(_) => caller?.require_administrator("download programs")?,
    }
    let path = master.programs.find(&hash).ok_or_else(|| missing_upload_error(&hash))?;
    let file = tokio::fs::File::open(path).await.map_err(ApiError::not_found)?;
    // These headers stop a browser from rendering a tenant's upload as a page of the master's origin.
    let headers = [(header::CONTENT_TYPE, "application/octet-stream"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
    Ok((headers, Body::from_stream(tokio_util::io::ReaderStream::with_capacity(file, 1 << 18))).into_response())
}
