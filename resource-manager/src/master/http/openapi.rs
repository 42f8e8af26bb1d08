//! The OpenAPI document, which merges the routes' own descriptions with the parts that are common to all routes.

use crate::master::state::Caller;
use axum::Json;
use firesteel_protocol::api::{ErrorBody, LogStream};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{self, Content, Ref, ResponseBuilder};

#[derive(utoipa::OpenApi)]
#[openapi(
    info(title = "Firesteel", description = "A cluster's master. Times are seconds since the Unix epoch."),
    components(schemas(ErrorBody, LogStream)),
    security(("token" = []))
)]
struct CommonApiSpec;

/// Get this OpenAPI document
#[utoipa::path(
    get, path = "/api/openapi.json", tag = "Master", operation_id = "document",
    responses((status = 200, description = "OpenAPI 3.1", body = Object))
)]
pub async fn get_document(_: Caller) -> Json<openapi::OpenApi> {
    let mut document =
        <CommonApiSpec as utoipa::OpenApi>::openapi().merge_from(super::build_api_router().into_openapi());
    document.info.license = None;
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", bearer);
    let body = Content::new(Some(Ref::from_schema_name("ErrorBody")));
    let error_response =
        ResponseBuilder::new().description("An error, with its cause").content("application/json", body).build();
    for item in document.paths.paths.values_mut() {
        for operation in
            [&mut item.get, &mut item.head, &mut item.post, &mut item.put, &mut item.delete].into_iter().flatten()
        {
            operation.responses.responses.insert("default".into(), error_response.clone().into());
        }
    }
    Json(document)
}
