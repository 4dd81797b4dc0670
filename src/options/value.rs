//! Option values, the domains that they are parsed in, and the syntax of an option string.

use std::fmt;

use crate::error::{Error, Result, ensure, error};
use Domain::{Between, Fraction, Integers, IntegersOrAuto, OneOf, Switch, SwitchOr};
use OptionValue::{Bool, CudaDevice, Float, Integer, Keyword};

const MAX_TEXT_BYTES: usize = 4096;

/// The value of an option. Its `Display` is the shortest text that parses to the same value.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum OptionValue {
    /// A finite number.
    Float(f64),
    /// A non-negative integer.
    Integer(u64),
    /// `on` or `off`.
    Bool(bool),
    /// One of the option's named choices.
    Keyword(&'static str),
    /// `cuda:N`.
    CudaDevice(u16),
}

impl fmt::Display for OptionValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Float(x) if x == 0.0 || (1e-4..1e5).contains(&x.abs()) => write!(f, "{x}"),
            Float(x) => write!(f, "{x:e}"),
            Integer(n) => write!(f, "{n}"),
            Bool(is_on) => f.write_str(if is_on { "on" } else { "off" }),
            Keyword(keyword) => f.write_str(keyword),
            CudaDevice(index) => write!(f, "cuda:{index}"),
        }
    }
}

/// The values that an option accepts.
#[derive(Clone, Copy)]
pub enum Domain {
    Between(f64, f64),
    /// The interval [0, 1).
    Fraction,
    Integers(u64, u64),
    IntegersOrAuto(u64, u64),
    /// Keywords, or integers in decimal.
    OneOf(&'static [&'static str]),
    Switch,
    /// A switch, or this keyword.
    SwitchOr(&'static str),
    /// `cpu`, `cuda` or `cuda:N`.
    Device,
}

impl Domain {
    /// The inclusive bounds of a domain of floats.
    pub fn get_bounds(self) -> [f64; 2] {
        if let Between(min, max) = self { [min, max] } else { [0.0, 1f64.next_down()] }
    }

    pub fn contains(self, x: f64) -> bool {
        let [min, max] = self.get_bounds();
        (min..=max).contains(&x)
    }

    /// Parses `text` as the value of the option `name`.
    pub fn parse(self, name: &str, text: &str) -> Result<OptionValue> {
        let parse_integer = |min, max| text.parse().ok().filter(|n| (min..=max).contains(n)).map(Integer);
        let find_choice = |choices: &[&'static str], text: &str| {
            let choice = *choices.iter().find(|choice| choice.eq_ignore_ascii_case(text))?;
            Some(choice.parse().map_or(Keyword(choice), Integer))
        };
        let value = match self {
            Between(..) | Fraction => text.parse().ok().filter(|&x| self.contains(x)).map(Float),
            Integers(min, max) => parse_integer(min, max),
            IntegersOrAuto(min, max) => parse_integer(min, max).or(find_choice(&["auto"], text)),
            OneOf(choices) => find_choice(choices, text),
            Switch => (find_choice(&["on", "true", "1"], text).and(Some(Bool(true)))).or(find_choice(
                &["off", "false", "0"],
                text,
            )
            .and(Some(Bool(false)))),
            SwitchOr(keyword) => Switch.parse(name, text).ok().or(find_choice(&[keyword], text)),
            Self::Device => match text.split_once(':') {
                Some((kind, index)) => find_choice(&["cuda"], kind).and(index.parse().ok().map(CudaDevice)),
                None => find_choice(&["cpu", "cuda"], text),
            },
        };
        value.ok_or_else(|| error!(InvalidOption, "option {name} must be {self}, not {text:?}"))
    }
}

impl fmt::Display for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Between(min, max) => write!(f, "a number in [{}, {}]", Float(min), Float(max)),
            Fraction => write!(f, "a number in [0, 1)"),
            Integers(min, max) => write!(f, "an integer in [{min}, {max}]"),
            IntegersOrAuto(min, max) => write!(f, "{}, or auto", Integers(min, max)),
            OneOf(choices) => write!(f, "one of {}", choices.join(", ")),
            Switch => write!(f, "on or off"),
            SwitchOr(keyword) => write!(f, "on, off or {keyword}"),
            Self::Device => write!(f, "cpu, cuda or cuda:N"),
        }
    }
}

/// The type of a field that stores an option.
pub trait Field: Sized {
    /// `None` if the field cannot represent `value`.
    fn from_value(value: OptionValue) -> Option<Self>;
    fn to_value(&self) -> OptionValue;
}

macro_rules! impl_field {
    ($($type:ty: $variant:ident),*) => {$(
        impl Field for $type {
            fn from_value(value: OptionValue) -> Option<Self> {
                if let $variant(inner) = value { Some(inner as _) } else { None }
            }

            fn to_value(&self) -> OptionValue {
                $variant(*self as _)
            }
        }
    )*};
}
impl_field!(f64: Float, u64: Integer, usize: Integer, bool: Bool);

/// `None` is `auto`.
impl<T: Field> Field for Option<T> {
    fn from_value(value: OptionValue) -> Option<Self> {
        Some(T::from_value(value))
    }

    fn to_value(&self) -> OptionValue {
        self.as_ref().map_or(Keyword("auto"), T::to_value)
    }
}

/// One option, which is stored in a `T`.
pub struct Accessor<T> {
    pub name: &'static str,
    pub domain: Domain,
    pub get: fn(&T) -> OptionValue,
    /// It ignores a value that the field cannot represent, which `domain` does not produce.
    pub set: fn(&mut T, OptionValue),
}

/// An [`Accessor`] of `name`, from the path of its field. `as [off, on]` maps two keywords to a `bool` field.
macro_rules! accessor {
    ($name:literal, $($field:ident).+ as [$off:literal, $on:literal]) => {
        Accessor {
            name: $name,
            domain: Domain::OneOf(&[$off, $on]),
            get: |options| OptionValue::Keyword(if options.$($field).+ { $on } else { $off }),
            set: |options, value| options.$($field).+ = value == OptionValue::Keyword($on),
        }
    };
    ($name:literal, $($field:ident).+ $([$slot:expr])?: $domain:expr) => {
        Accessor {
            name: $name,
            domain: $domain,
            get: |options| Field::to_value(&options.$($field).+$([$slot as usize])?),
            set: |options, value| {
                if let Some(value) = Field::from_value(value) {
                    options.$($field).+$([$slot as usize])? = value;
                }
            },
        }
    };
}
pub(super) use accessor;

/// The names and the unparsed values in an option string.
pub fn split_pairs(text: &str) -> Result<Vec<(&str, &str)>> {
    let len = text.len();
    ensure!(
        len <= MAX_TEXT_BYTES,
        InvalidOption,
        "the option string has {len} bytes; the limit is {MAX_TEXT_BYTES}"
    );
    (text.split(|c: char| c.is_whitespace() || c == ',').filter(|pair| !pair.is_empty()))
        .map(|pair| {
            pair.split_once('=').ok_or_else(|| {
                error!(InvalidOption, "{pair:?} is not of the form name=value, with no space around the =")
            })
        })
        .collect()
}

/// The inverse of [`split_pairs`].
pub fn format_options(options: impl IntoIterator<Item = (&'static str, OptionValue)>) -> String {
    options.into_iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" ")
}

pub fn create_unknown_error<'a>(name: &str, known_names: impl DoubleEndedIterator<Item = &'a str>) -> Error {
    let nearest = known_names.rev().max_by_key(|other| (1e6 * strsim::jaro_winkler(name, other)) as u32);
    error!(InvalidOption, "unknown option {name:?}; did you mean {:?}?", nearest.unwrap_or_default())
}
