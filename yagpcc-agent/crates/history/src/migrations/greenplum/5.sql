-- Version 5: who a statement was for, and roll-ups.

alter table statements
    add column last_ended timestamptz,
    add column application text,
    add column client_address text,
    add column role_name text,
    add column resource_queue text,
    add column tags text,
    add column is_costliest bigint;
create index long_statements on statements (submitted);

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

create table thinned (table_name text, listed_since timestamptz) distributed randomly;

create table waits (
    began timestamptz, ended timestamptz, tmid bigint, ssid bigint, ccnt bigint, length_ns bigint, is_over bigint,
    accuracy text, lock_type text, lock_mode text, relation text, is_relation_guessed bigint, segindex bigint,
    holder_count bigint, user_name text, database_name text, application text, query_id bigint, query_text text,
    is_text_cut bigint, importance bigint
) distributed randomly;
create index waits_by_key on waits (ssid, tmid, began);
create index waits_by_time on waits (ended);

create table blockers (
    began timestamptz, ended timestamptz, tmid bigint, ssid bigint, accuracy text, place bigint,
    held_until timestamptz, root_since timestamptz, root_until timestamptz, blocker_ssid bigint, pid bigint,
    user_name text, application text, state text, lock_mode text, is_ahead_in_queue bigint, xact_start timestamptz,
    prepared_xid bigint, gid text, prepared timestamptz, statement_ssid bigint, statement_ccnt bigint,
    query_id bigint, query_text text, is_text_cut bigint, is_statement_guessed bigint, is_over bigint,
    importance bigint
) distributed randomly;
create index blockers_by_key on blockers (began, tmid, ssid, place);
create index blockers_by_time on blockers (ended);

create table transactions (
    began timestamptz, ended timestamptz, tmid bigint, ssid bigint, ccnt bigint, length_ns bigint, idle_ns bigint,
    outcome text, statement_count bigint, is_complete bigint, has_blocked bigint, user_name text,
    database_name text, application text, elapsed_ns bigint, cpu_ns bigint, rchar_bytes bigint, wchar_bytes bigint,
    spill_bytes bigint, rows_count bigint, missing bigint, sampled bigint, partial bigint, query_id bigint,
    query_text text, is_text_cut bigint, importance bigint
) distributed randomly;
create index transactions_by_key on transactions (ssid, tmid, began);
create index transactions_by_time on transactions (ended);

create table session_log (
    began timestamptz, ended timestamptz, tmid bigint, ssid bigint, ccnt bigint, place bigint, depth bigint,
    parent_ccnt bigint, cursor_ccnt bigint, calls bigint, status text, is_outcome_missing bigint,
    collector_level text, elapsed_ns bigint, cpu_ns bigint, rchar_bytes bigint, wchar_bytes bigint,
    spill_bytes bigint, rows_count bigint, missing bigint, sampled bigint, partial bigint, query_id bigint,
    query_text text, is_text_cut bigint, importance bigint
) distributed randomly;
create index session_log_by_key on session_log (ssid, tmid, ccnt);
create index session_log_by_time on session_log (ended);

create table session_totals (
    began timestamptz, ended timestamptz, tmid bigint, ssid bigint, pid bigint, is_over bigint, last_place bigint,
    user_name text, database_name text, application text, elapsed_ns bigint, cpu_ns bigint, rchar_bytes bigint,
    wchar_bytes bigint, spill_bytes bigint, rows_count bigint, missing bigint, sampled bigint, partial bigint,
    importance bigint
) distributed randomly;
create index session_totals_by_key on session_totals (ssid, tmid, began);
create index session_totals_by_time on session_totals (ended);
