-- Version 5: who a statement was for, and roll-ups.

alter table statements
    add column last_ended timestamptz,
    add column application text,
    add column client_address text,
    add column role_name text,
    add column resource_queue text,
    add column tags text,
    add column is_costliest bigint;
create index long_statements on statements (ended, submitted) where ended - submitted > interval '1 minute';

create table rollups (
    kind text,
    began timestamptz,
    ended timestamptz,
    tier bigint,
    losses bigint,
    records bigint,
    bytes bigint,
    data bytea
) distributed randomly;
create index rollups_by_kind on rollups (kind, began);
create index rollups_by_tier on rollups (tier, ended, bytes);

create table shapes (id bigint primary key, needed_until timestamptz, tier bigint, bytes bigint, text text) distributed by (id);
create index shapes_by_tier on shapes (tier, needed_until, bytes);

create table renamed_shapes (old_id bigint, new_id bigint) distributed randomly;
create index renamed_shapes_by_id on renamed_shapes (old_id);

create table horizons (
    began timestamptz,
    rolled_until timestamptz,
    chosen_until timestamptz,
    complete_since timestamptz,
    detail_since timestamptz,
    slow_since timestamptz,
    minutes_since timestamptz,
    hours_since timestamptz,
    lasting_since timestamptz,
    retained_since timestamptz,
    reshaped_through bigint,
    check (rolled_until is not null)
) distributed randomly;
insert into horizons
    select 'epoch', 'epoch', 'epoch', since, since, 'epoch', 'epoch', 'epoch', 'epoch', 'epoch',
        -9223372036854775807 - 1
    from (select max(complete_since) as since from thinned) earlier;
drop table thinned;

create table thinned (table_name text, minor_since timestamptz, complete_since timestamptz) distributed randomly;
