//! Puts entries in groups by one or two dimensions, and names the groups.

use foldhash::HashMap;
use yagpcc_model::{OTHER_LABEL, wait_type};

use super::connection::Reader;
use crate::{
    error::Result,
    labels::{Dimension, Label, Labels, MAX_DIMENSIONS, tags_from_json},
    rollup::bytes::Dictionary,
};

/// For each dimension, a shape's id or the place of a value among the grouper's texts.
pub type GroupKey = [u64; MAX_DIMENSIONS];

/// What the records of a group have in common.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GroupName {
    /// The shape's id, or 0 if no dimension is the shape.
    pub query_id: u64,
    /// The value of each dimension. That of a shape is its template.
    pub values: Vec<String>,
}

pub struct Grouper<'a> {
    dimensions: &'a [Dimension],
    texts: Dictionary<Box<str>>,
    /// For each dimension that is a tag, the place of its value in each JSON text that has been met.
    tag_values: [HashMap<Box<str>, usize>; MAX_DIMENSIONS],
}

impl<'a> Grouper<'a> {
    pub fn new(dimensions: &'a [Dimension]) -> Self {
        let dimensions = &dimensions[..dimensions.len().min(MAX_DIMENSIONS)];
        Self { dimensions, texts: Dictionary::default(), tag_values: Default::default() }
    }

    pub fn key(&mut self, shape: u64, labels: &Labels) -> GroupKey {
        let mut key = GroupKey::default();
        for (index, dimension) in self.dimensions.iter().enumerate() {
            key[index] = match dimension {
                Dimension::Shape => shape,
                Dimension::Label(label) => self.texts.place_of(labels[*label]) as u64,
                Dimension::WaitType => self.texts.place_of(wait_type(labels[Label::Wait])) as u64,
                Dimension::Tag(name) => self.place_of_tag(index, name, labels[Label::Tags]) as u64,
            };
        }
        key
    }

    fn place_of_tag(&mut self, index: usize, name: &str, json: &str) -> usize {
        if let Some(&place) = self.tag_values[index].get(json) {
            return place;
        }
        let tags = tags_from_json(json);
        let place =
            self.texts.place_of(if json == OTHER_LABEL { json } else { tags.get(name).unwrap_or("") });
        self.tag_values[index].insert(json.into(), place);
        place
    }

    /// A group's shape, if that is a dimension.
    pub fn shape(&self, key: GroupKey) -> Option<u64> {
        self.dimensions
            .iter()
            .zip(key)
            .find(|(dimension, _)| **dimension == Dimension::Shape)
            .map(|(_, shape)| shape)
    }

    fn text(&self, place: u64) -> &str {
        usize::try_from(place).ok().and_then(|place| self.texts.values.get(place)).map_or("", |text| text)
    }

    /// Orders groups that rank the same, by their shapes' ids and by their values.
    pub fn tie_breaker(&self, key: GroupKey) -> impl Ord + use<'_, 'a> {
        std::array::from_fn::<_, MAX_DIMENSIONS, _>(|index| match self.dimensions.get(index) {
            Some(Dimension::Shape) => (key[index].cast_signed(), ""),
            Some(_) => (0, self.text(key[index])),
            None => (0, ""),
        })
    }

    /// Keeps the `limit` groups with the highest scores, the highest first.
    pub fn rank<T>(&self, groups: &mut Vec<(GroupKey, T)>, limit: usize, score: impl Fn(&T) -> f64) {
        let order = |one: &(GroupKey, T), other: &(GroupKey, T)| {
            score(&other.1)
                .total_cmp(&score(&one.1))
                .then_with(|| self.tie_breaker(one.0).cmp(&self.tie_breaker(other.0)))
        };
        if groups.len() > limit {
            groups.select_nth_unstable_by(limit, order);
            groups.truncate(limit);
        }
        groups.sort_by(order);
    }

    pub fn names(&self, reader: &mut Reader, keys: &[GroupKey]) -> Result<Vec<GroupName>> {
        let templates = reader.templates(keys.iter().filter_map(|&key| self.shape(key)))?;
        let name = |&key: &GroupKey| {
            let values = self.dimensions.iter().zip(key).map(|(dimension, value)| match dimension {
                Dimension::Shape => templates.get(&value).cloned().unwrap_or_default(),
                _ => self.text(value).into(),
            });
            GroupName { query_id: self.shape(key).unwrap_or(0), values: values.collect() }
        };
        Ok(keys.iter().map(name).collect())
    }
}
