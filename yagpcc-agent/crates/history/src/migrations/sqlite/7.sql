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

create table thinned (table_name text, minor_since bigint, complete_since bigint);
