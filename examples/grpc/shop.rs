//! A catalog whose every read takes 200 ms. It knows nothing of coalescing.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use tonic::{Request, Response, Result, Status, Streaming};

use crate::generated::{Filter, Imported, Item, ItemId, catalog_server::Catalog};

#[derive(Clone, Default)]
pub struct Shop {
    items: Arc<Mutex<BTreeMap<u64, Item>>>,
    reads: Arc<AtomicU32>,
}

impl Shop {
    /// How many reads there have been since this was last asked.
    pub fn take_reads(&self) -> u32 {
        self.reads.swap(0, Relaxed)
    }

    pub fn put(&self, item: Item) {
        self.items.lock().unwrap().insert(item.id, item);
    }

    async fn read(&self) -> BTreeMap<u64, Item> {
        self.reads.fetch_add(1, Relaxed);
        let items = self.items.lock().unwrap().clone();
        tokio::time::sleep(Duration::from_millis(200)).await;
        items
    }

    async fn get(self, ItemId { id }: ItemId) -> Result<Item> {
        self.read().await.remove(&id).ok_or_else(|| Status::not_found(format!("no item {id}")))
    }
}

type Items = BoxStream<'static, Result<Item>>;

#[tonic::async_trait]
impl Catalog for Shop {
    type ListItemsStream = Items;
    type LookUpItemsStream = Items;

    async fn get_item(&self, request: Request<ItemId>) -> Result<Response<Item>> {
        self.clone().get(request.into_inner()).await.map(Response::new)
    }

    async fn list_items(&self, request: Request<Filter>) -> Result<Response<Items>> {
        let Filter { prefix } = request.into_inner();
        let items = self.read().await.into_values();
        let items = items.filter(move |item| item.name.starts_with(&prefix));
        Ok(Response::new(stream::iter(items).map(Ok).boxed()))
    }

    async fn put_item(&self, request: Request<Item>) -> Result<Response<Item>> {
        self.put(request.get_ref().clone());
        Ok(Response::new(request.into_inner()))
    }

    async fn import_items(&self, request: Request<Streaming<Item>>) -> Result<Response<Imported>> {
        let (mut items, mut count) = (request.into_inner(), 0);
        while let Some(item) = items.message().await? {
            self.put(item);
            count += 1;
        }
        Ok(Response::new(Imported { count }))
    }

    async fn look_up_items(&self, request: Request<Streaming<ItemId>>) -> Result<Response<Items>> {
        let shop = self.clone();
        Ok(Response::new(request.into_inner().and_then(move |id| shop.clone().get(id)).boxed()))
    }
}
