//! Finds the few matchers that could apply to a call, however many there are.
//!
//! A node files its matchers under the literal text of whichever field tells them apart best, and
//! each large bucket is split again by another field.

use std::collections::BTreeSet;

use foldhash::HashMap;

use crate::call::Reading;
use crate::matcher::Matcher;
use crate::path::without_final_slash;
use crate::pattern::Anchor;
use crate::{Call, Pattern};

pub(crate) enum Index {
    Leaf(Vec<usize>),
    Split(Box<Split>),
}

pub(crate) struct Split {
    field: Field,
    whole: HashMap<Box<str>, Index>,
    prefixes: Affixes,
    suffixes: Affixes,
    /// Matchers that could match any text in this field.
    rest: Index,
}

#[derive(Default)]
struct Affixes {
    buckets: HashMap<Box<str>, Index>,
    lengths: BTreeSet<usize>,
}

impl Index {
    pub(crate) fn new(matchers: &[&Matcher]) -> Self {
        Self::build(matchers, (0..matchers.len()).collect(), &FIELDS)
    }

    /// Positions, in ascending order, of every matcher that matches the call, among few others.
    pub(crate) fn candidates(&self, call: &Call) -> Vec<usize> {
        let mut found = Vec::new();
        self.collect(call, &mut found);
        found.sort_unstable();
        found.dedup();
        found
    }

    fn build(matchers: &[&Matcher], positions: Vec<usize>, fields: &[Field]) -> Self {
        if positions.len() <= LEAF_SIZE {
            return Self::Leaf(positions);
        }
        let filings = fields.iter().map(|field| Filing::new(*field, matchers, &positions));
        let Some(best) = filings.filter(|filing| !filing.buckets.is_empty()).min_by_key(Filing::worst_case)
        else {
            return Self::Leaf(positions);
        };
        let fields: Vec<_> = fields.iter().copied().filter(|field| *field != best.field).collect();
        let mut split = Split {
            field: best.field,
            whole: HashMap::default(),
            prefixes: Affixes::default(),
            suffixes: Affixes::default(),
            rest: Self::build(matchers, best.rest, &fields),
        };
        for (anchor, bucket) in best.buckets {
            let child = Self::build(matchers, bucket, &fields);
            match anchor {
                Anchor::Whole(text) => drop(split.whole.insert(text.into(), child)),
                Anchor::Prefix(text) => split.prefixes.insert(text, child),
                Anchor::Suffix(text) => split.suffixes.insert(text, child),
            }
        }
        Self::Split(Box::new(split))
    }

    fn collect(&self, call: &Call, found: &mut Vec<usize>) {
        let split = match self {
            Self::Leaf(positions) => return found.extend(positions),
            Self::Split(split) => split,
        };
        split.rest.collect(call, found);
        split.field.each_text(call, |text| {
            let by_prefix = split.prefixes.matching(text, |length| text.get(..length));
            let by_suffix = split.suffixes.matching(text, |length| text.get(text.len() - length..));
            for child in split.whole.get(text).into_iter().chain(by_prefix).chain(by_suffix) {
                child.collect(call, found);
            }
        });
    }
}

impl Affixes {
    fn insert(&mut self, text: &str, child: Index) {
        self.lengths.insert(text.len());
        self.buckets.insert(text.into(), child);
    }

    fn matching<'a>(
        &'a self,
        text: &str,
        cut: impl Fn(usize) -> Option<&'a str>,
    ) -> impl Iterator<Item = &'a Index> {
        self.lengths.range(..=text.len()).filter_map(move |length| self.buckets.get(cut(*length)?))
    }
}

/// Matchers sorted by one field.
struct Filing<'a> {
    field: Field,
    buckets: HashMap<Anchor<'a>, Vec<usize>>,
    rest: Vec<usize>,
}

impl<'a> Filing<'a> {
    fn new(field: Field, matchers: &[&'a Matcher], positions: &[usize]) -> Self {
        let mut filing = Self { field, buckets: HashMap::default(), rest: Vec::new() };
        for (position, matcher) in
            positions.iter().filter_map(|position| Some((*position, *matchers.get(*position)?)))
        {
            let anchors: Option<Vec<_>> = field.patterns(matcher).into_iter().map(Pattern::anchor).collect();
            let Some(anchors) = anchors.filter(|anchors| !anchors.is_empty()) else {
                filing.rest.push(position);
                continue;
            };
            for anchor in anchors {
                let bucket = filing.buckets.entry(anchor).or_default();
                if bucket.last() != Some(&position) {
                    bucket.push(position);
                }
            }
        }
        filing
    }

    fn worst_case(&self) -> usize {
        self.rest.len() + self.buckets.values().map(Vec::len).max().unwrap_or_default()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Field {
    Host,
    Server,
    Agent,
    Path,
    Tool,
    Operation,
}

impl Field {
    fn patterns(self, matcher: &Matcher) -> Vec<&Pattern> {
        match self {
            Self::Host => matcher.host.iter().map(|host| &host.name).collect(),
            Self::Server => matcher.server.iter().collect(),
            Self::Agent => matcher.agent.iter().collect(),
            Self::Path => matcher.path.iter().flat_map(|path| &path.folded).collect(),
            Self::Tool => matcher.tool.iter().collect(),
            Self::Operation => matcher.operation.iter().collect(),
        }
    }

    fn each_text(self, call: &Call, mut visit: impl FnMut(&str)) {
        let text = match self {
            Self::Host => call.http.as_ref().map(|http| http.endpoint.host.as_str()),
            Self::Server => call.server(),
            Self::Agent => Some(&*call.agent),
            Self::Tool => call.tool(),
            Self::Operation => Some(&*call.operation),
            Self::Path => {
                for path in Reading::all(call).filter_map(|reading| reading.path).map(str::to_lowercase) {
                    visit(&path);
                    if without_final_slash(&path) != path {
                        visit(without_final_slash(&path));
                    }
                }
                None
            }
        };
        text.into_iter().for_each(visit);
    }
}

const FIELDS: [Field; 6] =
    [Field::Host, Field::Server, Field::Agent, Field::Path, Field::Tool, Field::Operation];
const PLACE_FIELDS: [Field; 4] = [Field::Host, Field::Server, Field::Agent, Field::Path];
const LEAF_SIZE: usize = 4;

/// Things that have a matcher, with the means to find them.
pub(crate) struct Indexed<T> {
    items: Vec<T>,
    by_call: Index,
    /// Those that depend on a body, by what is known before it is read.
    by_place: Index,
}

impl<T: AsRef<Matcher>> Indexed<T> {
    pub(crate) fn new(items: Vec<T>) -> Self {
        let matchers: Vec<_> = items.iter().map(AsRef::as_ref).collect();
        let inspecting = matchers
            .iter()
            .enumerate()
            .filter(|(_, matcher)| matcher.reads_args() || matcher.speaks_of_mcp());
        let by_place =
            Index::build(&matchers, inspecting.map(|(position, _)| position).collect(), &PLACE_FIELDS);
        Self { by_call: Index::new(&matchers), by_place, items }
    }

    pub(crate) fn all(&self) -> &[T] {
        &self.items
    }

    pub(crate) fn len(&self) -> usize {
        self.items.len()
    }

    /// In the order written.
    pub(crate) fn candidates(&self, call: &Call) -> Vec<&T> {
        self.at(self.by_call.candidates(call))
    }

    /// Those that read `args` or speak of MCP, and could apply where this call is going.
    pub(crate) fn inspecting(&self, call: &Call) -> Vec<&T> {
        self.at(self.by_place.candidates(call))
    }

    pub(crate) fn inspecting_matchers(&self, call: &Call) -> impl Iterator<Item = &Matcher> {
        self.inspecting(call).into_iter().map(AsRef::as_ref)
    }

    fn at(&self, positions: Vec<usize>) -> Vec<&T> {
        positions.into_iter().filter_map(|position| self.items.get(position)).collect()
    }
}
