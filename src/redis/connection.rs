//! Opens connections to a single server, a Sentinel group or a Cluster.

use std::{pin::Pin, sync::Arc, time::Duration};

use futures_util::{Stream, StreamExt, future::select_ok};
use redis::{
    AsyncConnectionConfig, BasicAuth, Client, Cmd, ConnectionAddr, ConnectionInfo, ErrorKind,
    FromRedisValue, ProtocolVersion, RedisResult, StreamingCredentialsProvider, TlsCertificates,
    TlsMode,
    aio::{AsyncPushSender, MultiplexedConnection},
    cluster::ClusterClientBuilder,
    cluster_async::ClusterConnection,
    io::tcp::TcpSettings,
    sentinel::{SentinelClient, SentinelClientBuilder, SentinelServerType},
};

use super::error::is_redirect;

/// How often a command is repeated after the Cluster client has exhausted its own retries.
const MAX_REDIRECT_RETRIES: usize = 5;
/// How long one node may take to accept a connection.
const NODE_CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// `N` is a node: a URL, or the [`ConnectionInfo`] that it was parsed to.
#[derive(Clone)]
pub(super) enum Topology<N> {
    Single(N),
    Sentinel { sentinels: Vec<N>, master: N },
    Cluster(Vec<N>),
}

/// One provider for all connections.
#[derive(Clone)]
pub(super) struct SharedCredentialsProvider(pub(super) Arc<dyn StreamingCredentialsProvider>);

impl StreamingCredentialsProvider for SharedCredentialsProvider {
    fn subscribe(&self) -> Pin<Box<dyn Stream<Item = RedisResult<BasicAuth>> + Send>> {
        self.0.subscribe()
    }
}

/// It has no response timeout, and closes when its last clone is dropped.
#[derive(Clone)]
pub(super) enum Connection {
    Node(MultiplexedConnection),
    /// Reconnects to its nodes by itself.
    Cluster(ClusterConnection),
}

impl Connection {
    pub(super) async fn send_command<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        match self.clone() {
            Self::Node(mut node) => command.query_async(&mut node).await,
            Self::Cluster(mut cluster) => {
                // The client sends `ASKING` separately, so a concurrent command can consume it.
                // That can recur on each of its immediate retries, but rarely after a delay.
                for _ in 0..MAX_REDIRECT_RETRIES {
                    match command.query_async(&mut cluster).await {
                        Err(error) if is_redirect(&error) => {}
                        reply => return reply,
                    }
                    tokio::time::sleep(Duration::from_millis(fastrand::u64(1..=10))).await;
                }
                command.query_async(&mut cluster).await
            }
        }
    }
}

#[derive(Clone)]
pub(super) struct Connector {
    pub(super) topology: Topology<ConnectionInfo>,
    pub(super) certificates: TlsCertificates,
    pub(super) credentials_provider: Option<SharedCredentialsProvider>,
}

impl Connector {
    /// Finds the configuration errors that can be found without a server.
    pub(super) fn validate_config(&self) -> RedisResult<()> {
        match &self.topology {
            Topology::Single(_) => Ok(()),
            Topology::Sentinel { sentinels, master } => {
                self.build_sentinel_client(sentinels, master, get_credentials(master)).map(drop)
            }
            Topology::Cluster(nodes) => self.configure_cluster(nodes).build().map(drop),
        }
    }

    /// Replaces a Sentinel group by its current master, so that all connections reach one server.
    pub(super) async fn resolve_master(&self) -> RedisResult<Self> {
        let Topology::Sentinel { sentinels, master } = &self.topology else {
            return Ok(self.clone());
        };
        Ok(Self {
            topology: Topology::Single(self.find_master(sentinels, master).await?),
            ..self.clone()
        })
    }

    /// Opens a connection for commands. Outside a Cluster, `push_sender` is notified when it closes.
    pub(super) async fn open_connection(
        &self,
        push_sender: impl AsyncPushSender,
    ) -> RedisResult<Connection> {
        if let Topology::Cluster(nodes) = &self.topology {
            let client = self.configure_cluster(nodes).build()?;
            return client.get_async_connection().await.map(Connection::Cluster);
        }
        self.connect_to_key_owner("", push_sender).await.map(Connection::Node)
    }

    /// Opens a connection to the one node that serves `key`.
    pub(super) async fn connect_to_key_owner(
        &self,
        key: &str,
        push_sender: impl AsyncPushSender,
    ) -> RedisResult<MultiplexedConnection> {
        let node = match &self.topology {
            Topology::Single(node) => node.clone(),
            Topology::Sentinel { sentinels, master } => self.find_master(sentinels, master).await?,
            Topology::Cluster(nodes) => {
                let lookups = nodes.iter().map(|node| Box::pin(self.find_key_owner(node, key)));
                select_ok(lookups).await?.0
            }
        };
        self.connect_to_node(node, AsyncConnectionConfig::new().set_push_sender(push_sender)).await
    }

    async fn connect_to_node(
        &self,
        node: ConnectionInfo,
        config: AsyncConnectionConfig,
    ) -> RedisResult<MultiplexedConnection> {
        let mut config =
            config.set_connection_timeout(Some(NODE_CONNECT_TIMEOUT)).set_response_timeout(None);
        if let Some(provider) = &self.credentials_provider {
            config = config.set_credentials_provider(provider.clone());
        }
        Client::open(node)?.get_multiplexed_async_connection_with_config(&config).await
    }

    /// A Cluster node that does not serve `key` replies with the address of the one that does.
    async fn find_key_owner(
        &self,
        node: &ConnectionInfo,
        key: &str,
    ) -> RedisResult<ConnectionInfo> {
        let mut connection =
            self.connect_to_node(node.clone(), AsyncConnectionConfig::new()).await?;
        let Err(error) = redis::cmd("EXISTS").arg(key).exec_async(&mut connection).await else {
            return Ok(node.clone());
        };
        let redirect = error.redirect_node().and_then(|(address, _slot)| {
            let (host, port) = address.rsplit_once(':')?;
            Some((host.trim_matches(['[', ']']), port.parse().ok()?))
        });
        let mut address = node.addr().clone();
        let (
            Some((owner_host, owner_port)),
            ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. },
        ) = (redirect, &mut address)
        else {
            return Err(error);
        };
        // An empty host means the host of the node that replied.
        if !owner_host.is_empty() {
            owner_host.clone_into(host);
        }
        *port = owner_port;
        Ok(node.clone().set_addr(address))
    }

    async fn find_master(
        &self,
        sentinels: &[ConnectionInfo],
        master: &ConnectionInfo,
    ) -> RedisResult<ConnectionInfo> {
        // The Sentinel client authenticates to check the master's role, and accepts no provider.
        let provided = match &self.credentials_provider {
            Some(provider) => provider.subscribe().next().await.transpose()?,
            None => None,
        };
        let credentials = provided.as_ref().map_or(get_credentials(master), |provided| {
            [Some(provided.username()), Some(provided.password())]
        });
        let mut client = self.build_sentinel_client(sentinels, master, credentials)?;
        Ok(client.async_get_client().await?.get_connection_info().clone())
    }

    fn configure_cluster(&self, nodes: &[ConnectionInfo]) -> ClusterClientBuilder {
        // Enough retries to follow a migrating slot. The supervisor handles outages.
        let mut builder = ClusterClientBuilder::new(nodes.iter().cloned())
            .tcp_settings(TcpSettings::default().set_nodelay(true))
            .connection_timeout(NODE_CONNECT_TIMEOUT)
            .retries(4)
            .min_retry_wait(5)
            .max_retry_wait(50);
        if let Some(provider) = &self.credentials_provider {
            builder = builder.set_credentials_provider(provider.clone());
        }
        if nodes.iter().any(is_tls) { builder.certs(self.certificates.clone()) } else { builder }
    }

    fn build_sentinel_client(
        &self,
        sentinels: &[ConnectionInfo],
        master: &ConnectionInfo,
        master_credentials: [Option<&str>; 2],
    ) -> RedisResult<SentinelClient> {
        let reject = |reason| Err((ErrorKind::InvalidClientConfig, reason).into());
        let (ConnectionAddr::Tcp(name, _) | ConnectionAddr::TcpTls { host: name, .. }) =
            master.addr()
        else {
            return reject("the host of the `master` URL must be the master's name");
        };
        let Some(sentinel_credentials) = sentinels.first().map(get_credentials) else {
            return reject("`sentinels` is empty");
        };
        if sentinels.iter().any(|sentinel| get_credentials(sentinel) != sentinel_credentials) {
            return reject("all `sentinels` must have the same username and password");
        }

        let addresses = sentinels.iter().map(|sentinel| sentinel.addr().clone());
        let mut builder = SentinelClientBuilder::new(addresses, name, SentinelServerType::Master)?
            .set_client_to_redis_protocol(ProtocolVersion::RESP3)
            .set_client_to_redis_db(master.redis_settings().db())
            .set_client_to_redis_tcp_settings(master.tcp_settings().clone());
        if is_tls(master) {
            builder = builder
                .set_client_to_redis_tls_mode(TlsMode::Secure)
                .set_client_to_redis_certificates(self.certificates.clone());
        }
        type Setter = fn(SentinelClientBuilder, String) -> SentinelClientBuilder;
        let setters: [Setter; 4] = [
            SentinelClientBuilder::set_client_to_redis_username,
            SentinelClientBuilder::set_client_to_redis_password,
            SentinelClientBuilder::set_client_to_sentinel_username,
            SentinelClientBuilder::set_client_to_sentinel_password,
        ];
        let values = [master_credentials, sentinel_credentials].concat();
        for (setter, value) in setters.into_iter().zip(values) {
            if let Some(value) = value {
                builder = setter(builder, value.to_owned());
            }
        }
        builder.build()
    }
}

pub(super) fn is_tls(node: &ConnectionInfo) -> bool {
    matches!(node.addr(), ConnectionAddr::TcpTls { .. })
}

/// The username and the password in the URL of `node`.
fn get_credentials(node: &ConnectionInfo) -> [Option<&str>; 2] {
    [node.redis_settings().username(), node.redis_settings().password()]
}
