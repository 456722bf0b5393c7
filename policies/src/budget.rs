//! `[[budget]]`: how much matching calls may spend in any one window of time.

use std::sync::Arc;
use std::time::Duration;

use toml::Spanned;

use crate::call::Reading;
use crate::condition::Condition;
use crate::matcher::Matcher;
use crate::section::{Text, duration, section_with_matchers};
use crate::{Call, Effect, Mistake, Per};

section_with_matchers! {
    /// A budget as written.
    BudgetSection { amount: Option<Text>, max: Spanned<i64>, every: Text, per: Option<Text> }
}

pub struct Budget {
    pub name: Arc<str>,
    pub max: i64,
    pub every: Duration,
    pub per: Per,
    /// Without one, each call costs 1.
    amount: Option<Condition>,
    matcher: Matcher,
}

impl Budget {
    pub(crate) fn compile(
        section: &BudgetSection,
        name: Arc<str>,
        operations: &[&str],
    ) -> Result<Self, Mistake> {
        if !(1..=MAX_AMOUNT).contains(section.max.get_ref()) {
            return Err(Mistake::new(section.max.span(), "a budget is a whole number from 1 to 10^15"));
        }
        let amount = section.amount.as_ref().map(Condition::compile_value).transpose()?;
        let mut matcher = Matcher::compile(&section.matchers(), operations)?;
        matcher.passes_args_on = amount.as_ref().is_some_and(Condition::reads_args);
        let (every, per) = (duration(&section.every)?, Per::compile(section.per.as_ref())?);
        Ok(Self { name, max: *section.max.get_ref(), every, per, amount, matcher })
    }

    /// The most that any reading of the call costs. An error says why that is not known.
    pub fn amount(&self, call: &Call, effect: Effect) -> Result<i64, String> {
        let Some(amount) = &self.amount else { return Ok(1) };
        Reading::suspect(call, effect).try_fold(0, |most, reading| match amount.whole_number(&reading)? {
            ..0 => Err("it is negative".into()),
            found => Ok(most.max(found)),
        })
    }
}

impl AsRef<Matcher> for Budget {
    fn as_ref(&self) -> &Matcher {
        &self.matcher
    }
}

const MAX_AMOUNT: i64 = 10_i64.pow(15);
