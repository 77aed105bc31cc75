//! A tonic server with one unary method.

use std::sync::Arc;

use futures_util::stream::Empty;
use sockets::generated::{
    Filter, Imported, Item, ItemId,
    catalog_server::{Catalog, CatalogServer},
};
use tokio::net::TcpListener;
use tonic::{
    Request, Response, Result, Status, Streaming,
    transport::{Server, server::TcpIncoming},
};
use tower_coalesce::{CoalesceLayer, grpc_methods};

use crate::{ServeResult, handler::Handler};

pub async fn serve(listener: TcpListener, handler: Arc<Handler>, coalesce: bool) -> ServeResult {
    let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
    let catalog = CatalogServer::from_arc(handler);
    if coalesce {
        let layer =
            CoalesceLayer::new(|_| Some(())).read_only(grpc_methods(["shop.Catalog/GetItem"]));
        Server::builder().layer(layer).add_service(catalog).serve_with_incoming(incoming).await?;
    } else {
        Server::builder().add_service(catalog).serve_with_incoming(incoming).await?;
    }
    Ok(())
}

fn reject_method<T>() -> Result<T> {
    Err(Status::unimplemented("this server has only GetItem"))
}

type NoItems = Empty<Result<Item>>;

#[tonic::async_trait]
impl Catalog for Handler {
    type ListItemsStream = NoItems;
    type LookUpItemsStream = NoItems;

    async fn get_item(&self, request: Request<ItemId>) -> Result<Response<Item>> {
        let call = self.run_call().await;
        Ok(Response::new(Item { id: request.get_ref().id, name: call.to_string() }))
    }

    async fn list_items(&self, _: Request<Filter>) -> Result<Response<NoItems>> {
        reject_method()
    }

    async fn put_item(&self, _: Request<Item>) -> Result<Response<Item>> {
        reject_method()
    }

    async fn import_items(&self, _: Request<Streaming<Item>>) -> Result<Response<Imported>> {
        reject_method()
    }

    async fn look_up_items(&self, _: Request<Streaming<ItemId>>) -> Result<Response<NoItems>> {
        reject_method()
    }
}
