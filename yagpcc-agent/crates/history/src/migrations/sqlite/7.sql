-- Version 7: who a statement was for, and roll-ups in place of the summaries that triggers kept.

drop trigger statement_added;
drop trigger statement_removed;
drop trigger statement_peaked;
drop table hours;
drop table peaks;

alter table statements add column last_ended bigint;
alter table statements add column application text;
alter table statements add column client_address text;
alter table statements add column role_name text;
alter table statements add column resource_queue text;
alter table statements add column tags text;
alter table statements add column is_costliest bigint;

-- The tier gains a value. The column is virtual, so no row is rewritten.
drop trigger statement_counted;
drop trigger statement_uncounted;
drop index statements_by_tier;
alter table statements drop column tier;
alter table statements add column tier bigint generated always as (case when is_costliest = 1 then 3 else
    case when histogram is not null or elapsed_ns < 100000000 then 0 when status = 'done' then 2 else 1 end end) virtual;
create index statements_by_tier on statements (tier, ended);
create index long_statements on statements (ended, submitted) where ended - submitted > 60000000;
insert into tiers values (3, 0);

create trigger statement_removed after delete on statements begin
    delete from slices where (ended, tmid, ssid, ccnt) = (old.ended, old.tmid, old.ssid, old.ccnt);
end;

create trigger statement_counted after insert on statements begin
    update tiers set bytes = bytes + 350 * (1 + (select count(*) from slices where (ended, tmid, ssid, ccnt) =
        (new.ended, new.tmid, new.ssid, new.ccnt))) where tier = new.tier;
end;

create trigger statement_uncounted before delete on statements begin
    update tiers set bytes = bytes - 350 * (1 + (select count(*) from slices where (ended, tmid, ssid, ccnt) =
        (old.ended, old.tmid, old.ssid, old.ccnt))) where tier = old.tier;
end;

create trigger statement_recounted after update of is_costliest on statements begin
    update tiers set bytes = bytes - 350 * (1 + (select count(*) from slices where (ended, tmid, ssid, ccnt) =
        (old.ended, old.tmid, old.ssid, old.ccnt))) where tier = old.tier;
    update tiers set bytes = bytes + 350 * (1 + (select count(*) from slices where (ended, tmid, ssid, ccnt) =
        (new.ended, new.tmid, new.ssid, new.ccnt))) where tier = new.tier;
end;

create view hours as select ended / 3600000000 * 3600000000 as ended,
    query_id, user_name, database_name, status, depth, sum(calls) as calls,
    sum(elapsed_ns) as elapsed_ns,
    sum(cpu_ns) as cpu_ns,
    sum(rchar_bytes) as rchar_bytes,
    sum(wchar_bytes) as wchar_bytes,
    sum(spill_bytes) as spill_bytes,
    sum(rows_count) as rows_count
    from statements group by 1, 2, 3, 4, 5, 6;

create view peaks as select ended / 1000000 * 1000000 as second,
    max(elapsed_ns) as most_elapsed_ns,
    max(cpu_ns) as most_cpu_ns,
    max(rchar_bytes) as most_rchar_bytes,
    max(wchar_bytes) as most_wchar_bytes,
    max(spill_bytes) as most_spill_bytes,
    max(rows_count) as most_rows_count
    from statements group by 1;

create table rollups (
    kind text,
    began bigint,
    ended bigint,
    tier bigint,
    losses bigint,
    records bigint,
    bytes bigint,
    data blob
);
create unique index rollups_by_kind on rollups (kind, began);
create index rollups_by_tier on rollups (tier, ended, bytes);

create table shapes (id integer primary key, needed_until bigint, tier bigint, bytes bigint, text text);
create index shapes_by_tier on shapes (tier, needed_until, bytes);

create table renamed_shapes (old_id bigint, new_id bigint);
create index renamed_shapes_by_id on renamed_shapes (old_id);

create table horizons (
    began bigint,
    rolled_until bigint,
    chosen_until bigint,
    complete_since bigint,
    detail_since bigint,
    slow_since bigint,
    minutes_since bigint,
    hours_since bigint,
    lasting_since bigint,
    retained_since bigint,
    reshaped_through bigint,
    check (rolled_until is not null)
);
insert into horizons
    select 0, 0, 0, since, since, 0, 0, 0, 0, 0,
        -9223372036854775807 - 1
    from (select max(complete_since) as since from thinned) earlier;
drop table thinned;

create table thinned (table_name text, listed_since bigint);

create table waits (
    began bigint, ended bigint, tmid bigint, ssid bigint, ccnt bigint, length_ns bigint, is_over bigint,
    accuracy text, lock_type text, lock_mode text, relation text, is_relation_guessed bigint, segindex bigint,
    holder_count bigint, user_name text, database_name text, application text, query_id bigint, query_text text,
    is_text_cut bigint, importance bigint
);
create index waits_by_key on waits (ssid, tmid, began);
create index waits_by_time on waits (ended);

create table blockers (
    began bigint, ended bigint, tmid bigint, ssid bigint, accuracy text, place bigint, held_until bigint,
    root_since bigint, root_until bigint, blocker_ssid bigint, pid bigint, user_name text, application text,
    state text, lock_mode text, is_ahead_in_queue bigint, xact_start bigint, prepared_xid bigint, gid text,
    prepared bigint, statement_ssid bigint, statement_ccnt bigint, query_id bigint, query_text text,
    is_text_cut bigint, is_statement_guessed bigint, is_over bigint, importance bigint
);
create index blockers_by_key on blockers (began, tmid, ssid, place);
create index blockers_by_time on blockers (ended);

create table transactions (
    began bigint, ended bigint, tmid bigint, ssid bigint, ccnt bigint, length_ns bigint, idle_ns bigint,
    outcome text, statement_count bigint, is_complete bigint, has_blocked bigint, user_name text,
    database_name text, application text, elapsed_ns bigint, cpu_ns bigint, rchar_bytes bigint, wchar_bytes bigint,
    spill_bytes bigint, rows_count bigint, missing bigint, sampled bigint, partial bigint, query_id bigint,
    query_text text, is_text_cut bigint, importance bigint
);
create index transactions_by_key on transactions (ssid, tmid, began);
create index transactions_by_time on transactions (ended);

create table session_log (
    began bigint, ended bigint, tmid bigint, ssid bigint, ccnt bigint, place bigint, depth bigint,
    parent_ccnt bigint, cursor_ccnt bigint, calls bigint, status text, is_outcome_missing bigint,
    collector_level text, elapsed_ns bigint, cpu_ns bigint, rchar_bytes bigint, wchar_bytes bigint,
    spill_bytes bigint, rows_count bigint, missing bigint, sampled bigint, partial bigint, query_id bigint,
    query_text text, is_text_cut bigint, importance bigint
);
create index session_log_by_key on session_log (ssid, tmid, ccnt);
create index session_log_by_time on session_log (ended);

create table session_totals (
    began bigint, ended bigint, tmid bigint, ssid bigint, pid bigint, is_over bigint, last_place bigint,
    user_name text, database_name text, application text, elapsed_ns bigint, cpu_ns bigint, rchar_bytes bigint,
    wchar_bytes bigint, spill_bytes bigint, rows_count bigint, missing bigint, sampled bigint, partial bigint,
    importance bigint
);
create index session_totals_by_key on session_totals (ssid, tmid, began);
create index session_totals_by_time on session_totals (ended);
