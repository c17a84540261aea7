//! Choices are dealt and not drawn by chance, so that a short run has every kind.

use fastrand::Rng;

/// The card at a place in an endless row of decks, each shuffled anew.
pub fn deal<T: Copy>(cards: &[T], seed: u64, place: usize) -> T {
    let mut deck = cards.to_vec();
    Rng::with_seed(seed.wrapping_mul(1_000_003) + (place / cards.len()) as u64).shuffle(&mut deck);
    deck[place % cards.len()]
}

#[test]
fn each_round_has_every_card_in_another_order() {
    let cards = Vec::from_iter(0..20);
    let round = |first| Vec::from_iter((first..first + 20).map(|place| deal(&cards, 7, place)));
    let (first, mut second) = (round(0), round(20));
    assert!(first != second && first == round(0));
    second.sort_unstable();
    assert_eq!(second, cards);
}
