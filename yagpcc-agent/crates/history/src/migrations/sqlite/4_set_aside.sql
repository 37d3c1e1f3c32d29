-- Begins the upgrade to version 4, from tables that have the columns of version 2.
--
-- The old tables are renamed here. New ones are then made by 1.sql and the files after it, and
-- sqlite/masking.rs moves the rows over while it masks their texts.

-- What is dropped here is not zeroed, which would take as much room in the log. Its pages are released.
drop trigger statement_added;
drop trigger statement_removed;
drop trigger if exists statement_peaked;
drop table hours;
drop table if exists peaks;
drop index statements_by_key;
drop index statements_by_shape;
drop index texts_by_need;

alter table statements rename to old_statements;
alter table slices rename to old_slices;
alter table sessions rename to old_sessions;
alter table texts rename to old_texts;

pragma secure_delete = on;
create index old_texts_by_need on old_texts (needed_until);

-- This table has no rows, and exists until the upgrade is complete.
create table unfinished_upgrade (unused);
