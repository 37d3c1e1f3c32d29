-- Version 8: a plan's nodes, their last reading, and what that says of tables. They are null in older rows.

alter table statements add column plan_tree_id bigint;
alter table statements add column plan_figures_id bigint;
alter table statements add column table_reads_id bigint;
create index statements_with_tables on statements (ended) where table_reads_id is not null;
