//! The Merkle tree of RFC 6962, over a stream's exact lines without their line ends.

use sha2::{Digest, Sha256};

pub type Hash = [u8; 32];

pub fn leaf(entry: &[u8]) -> Hash {
    Sha256::new_with_prefix([0]).chain_update(entry).finalize().into()
}

fn node(left: &Hash, right: &Hash) -> Hash {
    Sha256::new_with_prefix([1]).chain_update(left).chain_update(right).finalize().into()
}

/// Enough of a tree to extend it and to find its root: the roots of its perfect subtrees.
#[derive(Clone, Default)]
pub struct Frontier {
    size: u64,
    peaks: Vec<Hash>,
}

impl Frontier {
    pub fn push(&mut self, leaf: Hash) {
        let merged = self.peaks.len() - self.size.trailing_ones() as usize;
        let peak = self.peaks.drain(merged..).rfold(leaf, |right, left| node(&left, &right));
        self.peaks.push(peak);
        self.size += 1;
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn root(&self) -> Hash {
        let root = self.peaks.iter().rev().copied().reduce(|right, left| node(&left, &right));
        root.unwrap_or_else(|| Sha256::digest([]).into())
    }
}

/// A whole tree, from which any leaf's proof can be read.
pub struct Tree {
    /// From the leaves up. A node without a sibling rises as it is.
    levels: Vec<Vec<Hash>>,
}

impl Tree {
    pub fn new(leaves: Vec<Hash>) -> Self {
        let above = |level: &Vec<Hash>| {
            let (pairs, odd) = level.as_chunks();
            (!pairs.is_empty()).then(|| {
                pairs.iter().map(|[left, right]| node(left, right)).chain(odd.iter().copied()).collect()
            })
        };
        Self { levels: std::iter::successors(Some(leaves), above).collect() }
    }

    /// From the leaf's sibling upward.
    pub fn proof(&self, index: usize) -> Vec<Hash> {
        self.levels
            .iter()
            .zip(0..)
            .filter_map(|(level, height)| level.get((index >> height) ^ 1).copied())
            .collect()
    }
}

/// The root that `proof` leads to, if it is of the right length for that leaf in a tree of that size.
pub fn root_from_proof(leaf: Hash, index: u64, size: u64, proof: &[Hash]) -> Option<Hash> {
    let (mut hash, mut siblings) = (leaf, proof.iter());
    let (mut index, mut last) = (index, size.checked_sub(1).filter(|last| index <= *last)?);
    while last > 0 {
        if index % 2 == 1 {
            hash = node(siblings.next()?, &hash);
        } else if index < last {
            hash = node(&hash, siblings.next()?);
        }
        (index, last) = (index / 2, last / 2);
    }
    siblings.next().is_none().then_some(hash)
}
