//! Errors that several callers share.

use std::{error::Error as StdError, fmt, ops::Deref, sync::Arc};

use tower::BoxError;

use crate::Cause;

const CALL_FAILED: &str = "the coalesced call failed";

/// The error of [`Group`](crate::Group) and of the [`generic`](crate::generic) layer.
///
/// ```
/// use std::io;
/// use tower_coalesce::{Cause, Error};
///
/// fn get_status(error: &Error<io::Error>) -> u16 {
///     match error {
///         Error::Inner(error) if error.kind() == io::ErrorKind::NotFound => 404,
///         Error::Layer(Cause::Overloaded | Cause::CircuitOpen) => 503,
///         _ => 500,
///     }
/// }
/// ```
///
/// # Converting it
///
/// These behave the same for one caller and for many.
///
/// | `E` | Into | Write |
/// |---|---|---|
/// | Any `std::error::Error` | `anyhow::Error`, `BoxError` or an enum with `#[from] Error<E>` | `?` |
/// | `anyhow::Error`, `BoxError` | `anyhow::Error` or `BoxError` | [`.map_err(Error::into_std)?`](Self::into_std) |
/// | `Clone + From<Cause>` | `E` | [`.map_err(Error::into_cloned)?`](Self::into_cloned) |
///
/// The call's error is the `source()`, so `Display` does not repeat its message. The alternate
/// format, `{:#}`, appends it.
#[derive(Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error<E> {
    /// The call failed. Every caller that waited for it holds this same error.
    Inner(Arc<E>),
    /// A policy failed the caller, or the call was lost.
    Layer(Cause),
}

impl<E> Error<E> {
    #[inline]
    pub(crate) fn from_inner(error: E) -> Self {
        Self::Inner(Arc::new(error))
    }

    /// The call's error, if the call failed.
    pub fn inner(&self) -> Option<&E> {
        match self {
            Self::Inner(error) => Some(error),
            Self::Layer(_) => None,
        }
    }

    /// The call's error by value, if no other caller or cache entry holds it.
    ///
    /// That depends on timing. To inspect the error, use [`inner`](Self::inner).
    pub fn into_inner(self) -> Result<E, Self> {
        match self {
            Self::Inner(error) => Arc::try_unwrap(error).map_err(Self::Inner),
            Self::Layer(_) => Err(self),
        }
    }

    /// Converts to the call's error type, which is cloned if it is shared.
    pub fn into_cloned(self) -> E
    where
        E: Clone + From<Cause>,
    {
        match self {
            Self::Inner(error) => Arc::unwrap_or_clone(error),
            Self::Layer(cause) => cause.into(),
        }
    }

    /// Converts to a `std::error::Error`, for an `E` that only wraps one, as `anyhow::Error` and
    /// `BoxError` do. Its `source()` is the wrapped error, or the [`Cause`].
    ///
    /// ```
    /// use tower_coalesce::{Error, Group};
    ///
    /// async fn get_config(group: &Group<(), String, anyhow::Error>) -> anyhow::Result<String> {
    ///     let load = || async { Ok(tokio::fs::read_to_string("config.toml").await?) };
    ///     Ok(group.run((), load).await.map_err(Error::into_std)?)
    /// }
    /// ```
    pub fn into_std(self) -> impl StdError + Clone + Send + Sync + 'static
    where
        E: AsRef<dyn StdError + Send + Sync> + Send + Sync + 'static,
    {
        DynError(self)
    }
}

impl Error<BoxError> {
    /// Converts to a `BoxError`, for the outer layers: `.map_err(Error::into_boxed)`.
    ///
    /// An error that no other caller holds is returned unchanged. A shared one leads to the
    /// original through `source()`. [`into_std`](Self::into_std) treats both cases alike.
    pub fn into_boxed(self) -> BoxError {
        match self {
            Self::Inner(error) => Arc::try_unwrap(error)
                .unwrap_or_else(|shared| Box::new(DynError(Self::Inner(shared)))),
            Self::Layer(cause) => Box::new(cause),
        }
    }
}

impl<E> Clone for Error<E> {
    fn clone(&self) -> Self {
        match self {
            Self::Inner(error) => Self::Inner(error.clone()),
            Self::Layer(cause) => Self::Layer(*cause),
        }
    }
}

impl<E: fmt::Display> fmt::Display for Error<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Inner(error) if f.alternate() => write!(f, "{CALL_FAILED}: {error:#}"),
            Self::Inner(_) => f.write_str(CALL_FAILED),
            Self::Layer(cause) => cause.fmt(f),
        }
    }
}

impl<E: StdError + 'static> StdError for Error<E> {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.inner().map(|error| error as _)
    }
}

/// The result of [`Error::into_std`].
struct DynError<E>(Error<E>);

impl<E> Clone for DynError<E> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<E: AsRef<dyn StdError + Send + Sync>> fmt::Debug for DynError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Error").field("source", &self.source()).finish()
    }
}

impl<E: AsRef<dyn StdError + Send + Sync>> fmt::Display for DynError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.source().filter(|_| f.alternate()) {
            Some(source) => write!(f, "{CALL_FAILED}: {source:#}"),
            None => f.write_str(CALL_FAILED),
        }
    }
}

impl<E: AsRef<dyn StdError + Send + Sync>> StdError for DynError<E> {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        match &self.0 {
            Error::Inner(error) => Some(E::as_ref(error)),
            Error::Layer(cause) => Some(cause),
        }
    }
}

/// An error that several callers hold. It derefs to the original, which is also its `source()`.
#[derive(Debug)]
pub struct SharedError<E>(Arc<E>);

impl<E> From<E> for SharedError<E> {
    fn from(error: E) -> Self {
        Self(Arc::new(error))
    }
}

impl<E> Clone for SharedError<E> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<E> Deref for SharedError<E> {
    type Target = E;

    fn deref(&self) -> &E {
        &self.0
    }
}

impl<E: fmt::Display> fmt::Display for SharedError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<E: StdError + 'static> StdError for SharedError<E> {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        // The original itself and not its `Arc`, or no downcast would find it.
        Some(&*self.0)
    }
}

/// [`SharedError`] for a `BoxError`, which does not implement `Error` itself.
#[derive(Clone, Debug)]
pub(crate) struct SharedBoxError(pub(crate) Arc<BoxError>);

impl fmt::Display for SharedBoxError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl StdError for SharedBoxError {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&**self.0)
    }
}
