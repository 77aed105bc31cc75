//! Rows that compare settings with the defaults, through each interface, alone and in a herd.

use harness::{Entry, Goal, Role, Sampler, TableRun, wait::Wait};
use http_bench::{
    HttpLayer,
    requests::Requests,
    workloads::{Shape, Traffic},
};
use tower::Layer;
use tower_coalesce::{Group, generic};
use values::{
    contenders::{Backend, BackendError, Contender, Layered, Request},
    workloads::{Alone, Herd, Workload, create_number_keys},
};

pub const UNIT: &str =
    "Nanoseconds for each request above the bare call, and the ratio to the defaults";

pub const HERD_SIZE: usize = 1_000;

pub type Values = Group<u64, u64, BackendError>;
pub type Generic = generic::CoalesceLayer<u64, Request<u64>>;

/// An interface with one setting changed. The first of a row has the defaults.
pub struct Variant<T> {
    name: &'static str,
    interface: T,
    /// How many calls a herd makes.
    calls: usize,
    /// Runs after each sample, off the clock.
    after_sample: Box<dyn Fn()>,
}

impl<T> Variant<T> {
    pub fn new(name: &'static str, interface: T) -> Self {
        Self { name, interface, calls: 1, after_sample: Box::new(|| ()) }
    }

    pub fn with_call_count(self, calls: usize) -> Self {
        Self { calls, ..self }
    }

    pub fn after_sample(self, after_sample: impl Fn() + 'static) -> Self {
        Self { after_sample: Box::new(after_sample), ..self }
    }
}

#[derive(Clone, Copy)]
pub enum Load {
    Alone,
    Herd { calls: usize },
}

pub trait Interface: Sized {
    const NAME: &str;

    fn create_bare_sampler(load: Load) -> Sampler;
    fn create_sampler(self, load: Load) -> Sampler;
}

/// Adds a row for lone requests and one for a herd. Each calls `variants` anew.
pub fn add_rows<T: Interface>(table: &mut TableRun<'_>, variants: impl Fn() -> Vec<Variant<T>>) {
    type Loads = [(&'static str, fn(usize) -> Load); 2];
    let loads: Loads =
        [("alone", |_| Load::Alone), ("herd of 1,000", |calls| Load::Herd { calls })];
    for (name, load) in loads {
        table.add_row(&format!("{}, {name}", T::NAME), Goal::AtMost(2.0), || {
            let mut entries =
                vec![Entry::new("bare", Role::Bare, T::create_bare_sampler(load(HERD_SIZE)))];
            for (index, variant) in variants().into_iter().enumerate() {
                let Variant { name, interface, calls, after_sample } = variant;
                let mut sampler = interface.create_sampler(load(calls));
                entries.push(Entry::new(name, Role::against_first(index), move |time| {
                    let sample = sampler(time);
                    after_sample();
                    sample
                }));
            }
            entries
        });
    }
}

fn create_value_sampler(contender: impl Contender<u64>, load: Load) -> Sampler {
    match load {
        Load::Alone => {
            Alone { keys: create_number_keys(1024), wait: Wait::ONCE }.create_sampler(contender)
        }
        Load::Herd { calls } => Herd { keys: create_number_keys(1), callers: HERD_SIZE }
            .create_sampler_expecting(calls, contender),
    }
}

impl Interface for Values {
    const NAME: &str = "Group";

    fn create_bare_sampler(load: Load) -> Sampler {
        create_value_sampler(Backend, load)
    }

    fn create_sampler(self, load: Load) -> Sampler {
        create_value_sampler(self, load)
    }
}

impl Interface for Generic {
    const NAME: &str = "generic";

    fn create_bare_sampler(load: Load) -> Sampler {
        create_value_sampler(Backend, load)
    }

    fn create_sampler(self, load: Load) -> Sampler {
        create_value_sampler(Layered(self.layer(Backend)), load)
    }
}

fn create_http_traffic(load: Load) -> (Traffic, Shape) {
    match load {
        Load::Alone => (Requests::browser(256).into(), Shape::Alone),
        Load::Herd { calls } => {
            (Requests::browser(1).into(), Shape::Herd { callers: HERD_SIZE, calls })
        }
    }
}

impl Interface for HttpLayer {
    const NAME: &str = "HTTP";

    fn create_bare_sampler(load: Load) -> Sampler {
        let (traffic, shape) = create_http_traffic(load);
        traffic.create_bare_sampler(shape)
    }

    fn create_sampler(self, load: Load) -> Sampler {
        let (traffic, shape) = create_http_traffic(load);
        traffic.create_sampler(shape, |backend| self.layer(backend))
    }
}
