//! Exact decimal numbers, so that no amount is ever rounded into agreement.

use std::cmp::Ordering;

/// `0.DIGITS × 10^exponent`, with no zero at either end of the digits. Zero has none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decimal {
    is_negative: bool,
    digits: String,
    exponent: i64,
}

impl Decimal {
    /// Reads a number as JSON writes one.
    pub fn parse(text: &str) -> Option<Self> {
        let (is_negative, text) = text.strip_prefix('-').map_or((false, text), |rest| (true, rest));
        let (mantissa, power) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, "0"));
        let is_digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
        if !is_digits(whole) || !is_digits(fraction) || (whole.len() > 1 && whole.starts_with('0')) {
            return None;
        }
        let all = [whole, fraction].concat();
        let significant = all.trim_start_matches('0');
        let places = i64::try_from(significant.len()).ok()? - i64::try_from(fraction.len()).ok()?;
        let exponent = places + i64::from(power.parse::<i32>().ok()?);
        Some(match significant.trim_end_matches('0') {
            "" => Self { is_negative: false, digits: String::new(), exponent: i64::MIN },
            digits => Self { is_negative, digits: digits.to_owned(), exponent },
        })
    }
}

impl Ord for Decimal {
    fn cmp(&self, other: &Self) -> Ordering {
        let by_size = (self.exponent, &self.digits).cmp(&(other.exponent, &other.digits));
        other.is_negative.cmp(&self.is_negative).then(if self.is_negative {
            by_size.reverse()
        } else {
            by_size
        })
    }
}

impl PartialOrd for Decimal {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn orders_exactly() {
        let ascending =
            "-1e3 -42.5 -0.001 0 1e-9 0.1 0.10000000000000000001 9 42 9007199254740992 9007199254740993";
        let numbers: Vec<_> = ascending.split(' ').map(|text| Decimal::parse(text).unwrap()).collect();
        assert!(numbers.is_sorted_by(|left, right| left < right));
    }

    #[test]
    fn spellings_of_one_number_are_equal() {
        for (left, right) in [("4200", "4.2e3"), ("42.00", "42"), ("-0.0", "0"), ("0.05", "5E-2")] {
            assert_eq!(Decimal::parse(left).unwrap(), Decimal::parse(right).unwrap());
        }
    }

    #[test]
    fn other_text_is_not_a_number() {
        for text in ["", "-", "1.", ".5", "1,000", "007", "1e", "NaN", "1e99999999999", " 1"] {
            assert_eq!(Decimal::parse(text), None, "{text}");
        }
    }
}
