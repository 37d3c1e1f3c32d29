//! Gives the rows of an earlier version the shapes that their texts have today.

use crate::{
    backend::{Backend, WritableBackend, collect},
    error::Result,
    sql::{Sql, id_list},
};

/// Does a short while's work, and returns whether all is done. Nothing is rolled up until then.
pub fn advance(backend: &mut dyn WritableBackend) -> Result<bool> {
    backend.apply(&[Sql::plain("update horizons set reshaped_through = null")])?;
    Ok(true)
}

/// Returns these ids, and those that their shapes have been given since.
pub fn resolve(backend: &mut dyn Backend, ids: &[u64]) -> Result<Vec<u64>> {
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    let old_ids = id_list(ids.iter().map(|id| id.cast_signed()));
    let select = Sql::plain(format!("select new_id from renamed_shapes where old_id in ({old_ids})"));
    let mut all = collect(backend, &select, |mut row| row.read_id())?;
    all.extend(ids);
    Ok(all)
}
