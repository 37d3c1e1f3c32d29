-- Version 4: the quality marks of the metrics from id 67 on. They are null in older rows, which lack those metrics.

alter table statements add column later_marks text;
