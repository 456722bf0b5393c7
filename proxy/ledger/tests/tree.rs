#![cfg(test)]

use ct_merkle::mem_backed_tree::MemoryBackedTree;
use veda_ledger::tree::{Frontier, Tree, leaf, root_from_proof};

#[test]
fn roots_and_proofs_agree_with_an_independent_implementation() {
    let mut random = fastrand::Rng::with_seed(6962);
    let (mut oracle, mut frontier, mut leaves) =
        (MemoryBackedTree::<sha2::Sha256, Vec<u8>>::new(), Frontier::default(), Vec::new());
    for size in 1..=300 {
        let entry: Vec<u8> = (0..random.usize(..80)).map(|_| random.u8(..)).collect();
        leaves.push(leaf(&entry));
        frontier.push(leaf(&entry));
        oracle.push(entry);
        assert_eq!(frontier.root()[..], oracle.root().as_bytes()[..]);
        let tree = Tree::new(leaves.clone());
        for index in [0, random.usize(..size), size - 1] {
            let (proof, leads) = (tree.proof(index), |at: usize, proof: &[_]| {
                root_from_proof(leaves[index], at as u64, size as u64, proof)
            });
            assert_eq!(proof.concat(), oracle.prove_inclusion(index).as_bytes());
            assert_eq!(leads(index, &proof), Some(frontier.root()));
            assert_eq!([leads(size, &proof), leads(index, &[&proof[..], &[[0; 32]]].concat())], [None; 2]);
        }
    }
}
