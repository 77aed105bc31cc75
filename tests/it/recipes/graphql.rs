//! async-graphql with automatic persisted queries, behind the layer and its cache.

#[path = "snippets/graphql.rs"]
mod recipe;

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use async_graphql::{
    Context, EmptySubscription, Object, Schema,
    extensions::apollo_persisted_queries::{ApolloPersistedQueries, LruCacheStorage},
};
use axum::Router;
use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::create_json_request;
use crate::http_layer::support::{ms, send_request};

/// A document and its SHA-256 hash.
type Document = (&'static str, &'static str);

const QUERY: Document =
    ("{ stock }", "1a67e3a69804daf9371103f44ba37f37cbc7e3a3000cf0e9d42a852605c0c63a");
const MUTATION: Document =
    ("mutation { buy }", "3c5e5d275ceb3a2ae151778b8dc6f4834f121ffa6de7eb8e3963d91a2a158b68");

/// Takes 100 ms, and returns how many resolvers have been called.
async fn count_call(context: &Context<'_>) -> u32 {
    let call_number = context.data_unchecked::<AtomicU32>().fetch_add(1, SeqCst) + 1;
    sleep(ms(100)).await;
    call_number
}

struct Query;

#[Object(cache_control(max_age = 60))]
impl Query {
    async fn stock(&self, context: &Context<'_>) -> u32 {
        count_call(context).await
    }

    /// Fails in the first call only.
    async fn price(&self, context: &Context<'_>) -> Result<u32, &'static str> {
        Some(count_call(context).await).filter(|&number| number > 1).ok_or("database error")
    }
}

struct Mutation;

#[Object]
impl Mutation {
    async fn buy(&self, context: &Context<'_>) -> u32 {
        count_call(context).await
    }
}

fn create_app() -> Router {
    let storage = LruCacheStorage::new(256);
    let schema = Schema::build(Query, Mutation, EmptySubscription)
        .data(AtomicU32::new(0))
        .extension(ApolloPersistedQueries::new(storage.clone()))
        .finish();
    recipe::create_router(schema, storage)
}

fn build_hash_request((_, hash): Document) -> Value {
    json!({ "extensions": { "persistedQuery": { "version": 1, "sha256Hash": hash } } })
}

fn build_registration(document: Document) -> Value {
    let mut request = build_hash_request(document);
    request["query"] = document.0.into();
    request
}

async fn execute_request(app: &Router, user: &str, request: &Value) -> Value {
    let request = create_json_request("/graphql", user, request.to_string());
    let response = send_request(app, 0, request).await;
    assert_eq!(response.status, 200);
    serde_json::from_slice(&response.body).unwrap()
}

async fn execute_concurrently(app: &Router, request: &Value) -> Vec<Value> {
    join_all((0..10).map(|_| execute_request(app, "ann", request))).await
}

#[tokio::test(start_paused = true)]
async fn persisted_query_is_registered_and_then_shared() {
    let app = create_app();
    let response = execute_request(&app, "ann", &build_hash_request(QUERY)).await;
    assert_eq!(response["errors"][0]["message"], "PersistedQueryNotFound");
    for (request, call_number) in [(build_registration(QUERY), 1), (build_hash_request(QUERY), 2)] {
        let responses = execute_concurrently(&app, &request).await;
        assert_eq!(responses, vec![json!({ "data": { "stock": call_number } }); 10]);
    }
}

#[tokio::test(start_paused = true)]
async fn another_users_persisted_query_is_not_a_write_and_a_mutation_is() {
    let (app, query) = (create_app(), json!({ "query": QUERY.0 }));
    assert_eq!(execute_request(&app, "ann", &query).await["data"]["stock"], 1);
    for request in [build_hash_request(QUERY), build_registration(QUERY), build_hash_request(QUERY)]
    {
        execute_request(&app, "bob", &request).await;
        assert_eq!(
            execute_request(&app, "ann", &query).await["data"]["stock"],
            1,
            "after {request}"
        );
    }
    assert_eq!(execute_request(&app, "bob", &build_registration(MUTATION)).await["data"]["buy"], 4);
    assert_eq!(execute_request(&app, "ann", &query).await["data"]["stock"], 5);
}

#[tokio::test(start_paused = true)]
async fn mutation_is_never_shared_in_any_form() {
    let app = create_app();
    let mut with_empty_query = build_hash_request(MUTATION);
    with_empty_query["query"] = "".into();
    let requests = [
        json!({ "query": MUTATION.0 }),
        json!({ "query": "query A { stock } mutation B { buy }", "operationName": "B" }),
        build_registration(MUTATION),
        build_hash_request(MUTATION),
        with_empty_query,
    ];
    let mut call_numbers = Vec::new();
    for request in &requests {
        let responses = execute_concurrently(&app, request).await;
        call_numbers.extend(responses.iter().map(|it| it["data"]["buy"].as_u64().unwrap()));
    }
    call_numbers.sort_unstable();
    assert_eq!(call_numbers, Vec::from_iter(1..=50));
}

#[tokio::test(start_paused = true)]
async fn response_with_errors_is_shared_but_not_stored() {
    let (app, query) = (create_app(), json!({ "query": "{ price }" }));
    for response in execute_concurrently(&app, &query).await {
        assert_eq!(response["errors"][0]["message"], "database error");
    }
    for _ in 0..2 {
        assert_eq!(execute_request(&app, "ann", &query).await, json!({ "data": { "price": 2 } }));
    }
}
