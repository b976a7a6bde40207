package hub

import (
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
)

type metrics struct {
	requests  *prometheus.CounterVec
	statuses  *prometheus.CounterVec
	submitted prometheus.Counter
}

func newMetrics() *metrics {
	return &metrics{
		requests: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "sandboxhub_requests_total", Help: "HTTP requests, by status code."}, []string{"code"}),
		statuses: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "sandboxhub_status_changes_total", Help: "Tasks that this hub moved to a status; pending counts retries."}, []string{"status"}),
		submitted: prometheus.NewCounter(prometheus.CounterOpts{
			Name: "sandboxhub_tasks_submitted_total", Help: "Tasks that this hub queued."}),
	}
}

func (h *Hub) metricsHandler() http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(
		h.metrics.requests, h.metrics.statuses, h.metrics.submitted,
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
		prometheus.NewGaugeFunc(prometheus.GaugeOpts{
			Name: "sandboxhub_queued_tasks", Help: "Tasks pending or running, across all hubs."},
			func() float64 { length, _ := h.queue.stats(); return float64(length) }),
		prometheus.NewGaugeFunc(prometheus.GaugeOpts{
			Name: "sandboxhub_waiting_pollers", Help: "Pollers with a free slot that wait on this hub."},
			func() float64 { _, claims := h.queue.stats(); return float64(claims) }),
	)
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{})
}
