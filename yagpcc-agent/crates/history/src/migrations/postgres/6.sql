-- Version 6: a plan's nodes, their last reading, and what that says of tables. They are null in older rows.

alter table statements
    add column plan_tree_id bigint,
    add column plan_figures_id bigint,
    add column table_reads_id bigint;
