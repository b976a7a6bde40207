package api

import (
	"net/http"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/sandboxd/sandboxd/internal/runner"
	"github.com/sandboxd/sandboxd/internal/version"
)

type metrics struct {
	registry *prometheus.Registry
	// requests is indexed by the first digit of the status.
	requests                            [6]prometheus.Counter
	execs, timeouts, busy, otherErrors  prometheus.Counter
	uploaded, downloaded, spacesDeleted prometheus.Counter
}

func newMetrics(started time.Time, stats func() runner.Stats) *metrics {
	m := &metrics{registry: prometheus.NewRegistry()}
	add := promauto.With(m.registry)
	counter := func(name, help string, labels prometheus.Labels) prometheus.Counter {
		return add.NewCounter(prometheus.CounterOpts{Name: name, Help: help, ConstLabels: labels})
	}
	execErrors := func(reason string) prometheus.Counter {
		return counter("runbox_exec_errors_total", "Jobs that were not answered with 200.", prometheus.Labels{"reason": reason})
	}
	for class := 2; class < len(m.requests); class++ {
		m.requests[class] = counter("runbox_requests_total", "Requests, by the class of their status.", prometheus.Labels{"status": strconv.Itoa(class) + "xx"})
	}
	m.execs = counter("runbox_exec_total", "Jobs submitted to /v1/exec and /v1/run.", nil)
	m.timeouts, m.busy, m.otherErrors = execErrors("timeout"), execErrors("busy"), execErrors("other")
	m.uploaded = counter("runbox_upload_bytes_total", "Bytes of files uploaded.", nil)
	m.downloaded = counter("runbox_download_bytes_total", "Bytes of files and archives downloaded.", nil)
	m.spacesDeleted = counter("runbox_workspace_deletes_total", "Workspaces deleted on request.", nil)
	add.NewGaugeFunc(prometheus.GaugeOpts{Name: "runbox_uptime_seconds", Help: "Time since the server started."},
		func() float64 { return time.Since(started).Seconds() })
	add.NewGauge(prometheus.GaugeOpts{Name: "runbox_build_info", Help: "The server's version.", ConstLabels: prometheus.Labels{"version": version.Version}}).Set(1)
	m.registry.MustRegister(prometheus.CollectorFunc(func(out chan<- prometheus.Metric) { collectRunner(stats(), out) }))
	return m
}

func (m *metrics) handler() http.Handler {
	return promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{DisableCompression: true})
}

func (m *metrics) countRequest(status int) { m.requests[min(max(status/100, 2), 5)].Inc() }

// countExec counts a job, and its failure if it had one.
func (m *metrics) countExec(failed *failure) {
	m.execs.Inc()
	switch {
	case failed == nil:
	case failed.Code == codeTimeout:
		m.timeouts.Inc()
	case failed.Code == codeBusy:
		m.busy.Inc()
	default:
		m.otherErrors.Inc()
	}
}

func collectRunner(stats runner.Stats, out chan<- prometheus.Metric) {
	out <- prometheus.MustNewConstMetric(prometheus.NewDesc("runbox_active_execs", "Jobs that hold a slot.", nil, nil), prometheus.GaugeValue, float64(stats.Active))
	count := func(name, help, label, value string, n uint64) {
		out <- prometheus.MustNewConstMetric(prometheus.NewDesc(name, help, []string{label}, nil), prometheus.CounterValue, float64(n), value)
	}
	lookups := func(name, help string, hits, misses uint64) {
		count(name, help, "result", "hit", hits)
		count(name, help, "result", "miss", misses)
	}
	lookups("sandboxd_pool_lookups_total", "Jobs, by whether a started sandbox was waiting.", stats.PoolHits, stats.PoolMisses)
	lookups("sandboxd_interpreter_lookups_total", "Python and Node programs, by whether an interpreter was waiting.", stats.AheadHits, stats.AheadMisses)
	lookups("sandboxd_layer_lookups_total", "Dependency sets, by whether they were cached.", stats.LayerHits, stats.LayerMisses)
	for reason, n := range stats.Ended {
		count("sandboxd_jobs_ended_total", "Jobs, by why they ended.", "reason", string(reason), n)
	}
	stages := prometheus.NewDesc("sandboxd_stage_seconds", "Time spent in each stage of a job.", []string{"stage"}, nil)
	for stage, spent := range stats.Stages {
		out <- prometheus.MustNewConstSummary(stages, spent.Count, spent.Total.Seconds(), nil, stage)
	}
}
