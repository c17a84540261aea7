//! Working on all the objects of a kind.

use kube::Api;
use kube::api::ListParams;
use serde::de::DeserializeOwned;

/// How many writes may be under way.
pub const AT_ONCE: usize = 8;

/// What `keep` makes of each object. It reads by pages, since a cluster's Jobs may not fit in our memory together.
/// A kind whose CRD is not installed has no objects.
pub async fn list<K, T>(api: &Api<K>, params: ListParams, keep: impl Fn(K) -> Option<T>) -> kube::Result<Vec<T>>
where
    K: Clone + DeserializeOwned + std::fmt::Debug,
{
    let (mut params, mut kept) = (params.limit(200), Vec::new());
    loop {
        let page = match api.list(&params).await {
            Err(kube::Error::Api(status)) if status.code == 404 => return Ok(kept),
            page => page?,
        };
        kept.extend(page.items.into_iter().filter_map(&keep));
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(kept);
        }
    }
}
