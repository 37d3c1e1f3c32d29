-- Version 7: the rules' hits, and the profiles that rules have taken.

create table rule_hits (
    taken timestamptz, tmid bigint, ssid bigint, ccnt bigint, pid bigint, rule_name text, action text, outcome text,
    reason text, figures text, user_name text, database_name text, application text, client_address text,
    query_id bigint, query_text text, is_text_cut bigint, profile_id bigint, importance bigint
);
create index rule_hits_by_key on rule_hits (ssid, tmid, taken);
create index rule_hits_by_time on rule_hits (taken);

create table rule_profiles (
    profile_id bigint, ended timestamptz, tmid bigint, ssid bigint, ccnt bigint, summary bytea, stacks bytea,
    importance bigint
);
create index rule_profiles_by_key on rule_profiles (profile_id);
create index rule_profiles_by_time on rule_profiles (ended);
