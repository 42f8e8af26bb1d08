//! The size limit of each route's request body.

use crate::web::{self, MAX_CALL_BYTES};
use axum::extract::{DefaultBodyLimit, Request};
use axum::http::{HeaderMap, header};
use firesteel_protocol::{MAX_UPLOAD_BYTES, activity, api::MAX_STDIN_CHUNK_BYTES};

/// This exceeds Linux's default limit on the size of a program's arguments and environment.
pub const MAX_SUBMISSION_BYTES: usize = 4 << 20;
const MAX_REPORT_BYTES: usize = 32 << 20;

/// A request extension with the limit in bytes, for handlers that read the body frame by frame.
#[derive(Clone, Copy)]
pub struct BodyLimit(pub usize);

pub fn is_multipart_form(headers: &HeaderMap) -> bool {
    let content_type = web::get_header_text(headers, header::CONTENT_TYPE.as_str());
    content_type.is_some_and(|content_type| content_type.starts_with("multipart/form-data"))
}

/// Makes the extractors of `request` enforce the limit of its route, and returns that limit.
pub fn apply_body_limit(request: &mut Request) -> BodyLimit {
    let limit_bytes = match request.uri().path() {
        // Each form field also has its own limit, with a more specific error.
        "/api/apps" if is_multipart_form(request.headers()) => MAX_UPLOAD_BYTES,
        "/api/apps" => MAX_SUBMISSION_BYTES,
        "/api/agents/reports" => usize::MAX,
        activity::PATH => MAX_REPORT_BYTES,
        path if path.starts_with("/api/programs/") => MAX_UPLOAD_BYTES,
        path if path.ends_with("/stdin") => MAX_STDIN_CHUNK_BYTES,
        _ => MAX_CALL_BYTES,
    };
    DefaultBodyLimit::max(limit_bytes).apply(request);
    request.extensions_mut().insert(BodyLimit(limit_bytes));
    BodyLimit(limit_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use axum::{body::Body, extract::FromRequest};
    use bytes::Bytes;

    #[tokio::test]
    async fn extractors_enforce_route_limit_without_content_length() {
        for (path, limit_bytes) in [("/api/apps", MAX_SUBMISSION_BYTES), ("/api/apps/a/stdin", MAX_STDIN_CHUNK_BYTES)] {
            for length in [limit_bytes, limit_bytes + 1] {
                let mut request = Request::post(path).body(Body::from(vec![0; length])).unwrap();
                assert_eq!(apply_body_limit(&mut request).0, limit_bytes);
                let is_accepted = Bytes::from_request(request, &()).await.is_ok();
                assert_eq!(is_accepted, length == limit_bytes, "{length} bytes to {path}");
            }
        }
    }
}
