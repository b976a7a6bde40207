package api_test

import (
	"net/http"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

func TestEveryRouteAsksForTheKeyAndThenTheIdentity(t *testing.T) {
	c := serve(t, "")
	open := []string{"/health", "/ready"}
	anonymous := []string{"/metrics", "/openapi.json", "/v1/capabilities"}
	for path, item := range spec().Paths.Map() {
		for method := range item.Operations() {
			path = strings.ReplaceAll(path, "{name}", "main")
			req := c.NewRequest(method, path, "", nil)
			req.Header.Del("Authorization")
			without, with := c.Send(req), c.Do(method, path, "", nil)
			want := [2]int{401, 400}
			if slices.Contains(open, path) {
				want = [2]int{200, 200}
			} else if slices.Contains(anonymous, path) {
				want = [2]int{401, 200}
			}
			equal(t, method+" "+path, [2]int{without.Status, with.Status}, want)
		}
	}
	for _, header := range []string{"", c.Key, "Bearer", "Basic " + c.Key, "Bearer " + c.Key + "x", "Bearer " + c.Key[1:], "Bearer " + strings.ToUpper(c.Key)} {
		wantError(t, c.get("/v1/list", "Authorization", header), "unauthorized", "key")
	}
	for _, scheme := range []string{"bearer ", "BEARER  "} {
		wantStatus(t, c.get("/v1/list", "Authorization", scheme+c.Key), 200)
	}
	wantError(t, c.get("/nowhere", "Authorization", ""), "unauthorized", "key")
	wantError(t, c.get("/nowhere"), "not_found", "route")
	wrongMethod := c.get("/v1/exec")
	wantError(t, wrongMethod, "method_not_allowed", "method")
	equal(t, "Allow names POST", strings.Contains(wrongMethod.Header.Get("Allow"), "POST"), true)
	equal(t, "the served OpenAPI file", string(c.get("/openapi.json").Body), readFile(t, specFile))
}

func TestIdentities(t *testing.T) {
	c := serve(t, "")
	const token, namespace, principal = "X-Runbox-Identity", "X-Runbox-Namespace", "X-Runbox-Principal"
	send := func(route string, headers ...string) response {
		req := c.NewRequest(http.MethodPost, route, "", strings.NewReader(`{"command":"echo >>seen; wc -l <seen"}`))
		for pair := range slices.Chunk(headers, 2) {
			req.Header.Add(pair[0], pair[1])
		}
		return c.Send(req)
	}
	for _, bad := range [][]string{
		{token, ""}, {token, "a b"}, {token, "é"}, {token, strings.Repeat("x", 257)}, {token, "a", token, "a"},
		{namespace, "a"}, {principal, "a"}, {token, "a", namespace, "a"}, {token, "a", namespace, "a", principal, "a"},
		{namespace, "a", namespace, "a", principal, "a"}, {namespace, "..", principal, "a"}, {namespace, "a", principal, "."},
		{namespace, "a/b", principal, "a"}, {namespace, "a", principal, strings.Repeat("x", 129)},
	} {
		wantError(t, send("/v1/exec", bad...), "bad_request", "dentity")
		wantError(t, send("/v1/run", bad...), "bad_request", "dentity")
	}
	// Each of these is a workspace of its own.
	distinct := [][]string{
		{token, c.id}, {token, strings.ToLower(c.id)}, {token, "../" + c.id}, {token, c.id + "/a"}, {token, (c.id + strings.Repeat("~", 256))[:256]},
		{namespace, c.id, principal, "a"}, {namespace, "a", principal, c.id}, {namespace, c.id, principal, strings.Repeat("x", 128)},
	}
	for _, want := range []string{"1\n", "2\n"} {
		for _, headers := range distinct {
			equal(t, strings.Join(headers, " "), result(t, send("/v1/exec", headers...)).Stdout, want)
		}
	}
}

func TestCapabilitiesShowTheSettings(t *testing.T) {
	env := sandboxtest.New(t, "")
	env.Vars = []string{"RUNBOX_MAX_UPLOAD_BYTES=3KB", "RUNBOX_QUOTA_BYTES=2GiB", "RUNBOX_MAX_TIMEOUT=90"}
	got := decode[struct {
		OS, Arch  string
		Limits    map[string]float64
		Features  map[string]bool
		Languages []string
	}](t, serveEnv(t, env).get("/v1/capabilities"))
	for name, want := range map[string]float64{
		"max_upload_bytes": 3000, "max_command_bytes": 64 << 10, "max_attachments": 64, "max_stdout_bytes": 204800,
		"max_output_files": 20, "max_output_bytes": 200 << 20, "max_batch_files": 1000, "max_batch_bytes": 1 << 30,
		"quota_bytes": 2 << 30, "retention_seconds": 7 * 86400, "default_timeout_seconds": 60, "max_timeout_seconds": 90,
	} {
		equal(t, name, got.Limits[name], want)
	}
	if got.OS != "linux" || got.Arch != runtime.GOARCH || !got.Features["python"] || got.Features["libreoffice"] || !slices.Contains(got.Languages, "go") {
		t.Errorf("capabilities: %+v", got)
	}
}

func TestMetrics(t *testing.T) {
	c := serve(t, "")
	wantStatus(t, c.upload("a", "12345"), 200)
	wantStatus(t, c.get("/v1/path?path=files/a", "Range", "bytes=2-"), 206)
	wantStatus(t, c.get("/v1/path?path=missing"), 404)
	c.sh("true")
	wantStatus(t, c.Exec(c.id, request{Command: "sleep 600", TimeoutSeconds: 0.1}).Response, 409)
	wantStatus(t, c.Run("", request{Language: "cobol", Code: "x"}).Response, 400)
	wantStatus(t, c.delete("/v1/workspace"), 200)
	version := decode[struct{ Version string }](t, c.get("/health")).Version
	for name, want := range map[string]float64{
		`runbox_requests_total{status="4xx"}`: 3, "runbox_exec_total": 3, "runbox_active_execs": 0,
		`runbox_exec_errors_total{reason="timeout"}`: 1, `runbox_exec_errors_total{reason="busy"}`: 0, `runbox_exec_errors_total{reason="other"}`: 1,
		"runbox_upload_bytes_total": 5, "runbox_download_bytes_total": 3, "runbox_workspace_deletes_total": 1,
		`runbox_build_info{version="` + version + `"}`: 1, `sandboxd_jobs_ended_total{reason="timeout"}`: 1,
	} {
		equal(t, name, c.metric(name), want)
	}
	for _, name := range []string{`runbox_requests_total{status="2xx"}`, "runbox_uptime_seconds", `sandboxd_pool_lookups_total{result="hit"}`, `sandboxd_stage_seconds_sum{stage="run"}`} {
		equal(t, name+" is above 0", c.metric(name) > 0, true)
	}
}

func TestTheLogNamesRequestsAndHoldsNoSecrets(t *testing.T) {
	c := serve(t, "log_format: json")
	reply := c.post("/v1/exec?secret", `{"command":"echo secret >secret; echo secret","env":{"A":"secret"},"stdin":"secret"}`, "X-Request-Id", "trace-1")
	equal(t, "X-Request-Id", reply.Header.Get("X-Request-Id"), "trace-1")
	generated := c.get("/v1/path?path=../secret", "X-Request-Id", `"secret" x=y`).Header.Get("X-Request-Id")
	c.get("/secret", "Authorization", "Bearer secret")
	c.post("/v1/run", `{"secret":1}`)
	equal(t, "exit code", c.Stop(), 0)
	log := c.Log()
	for _, want := range []string{`"id":"trace-1","method":"POST","route":"/v1/exec","status":200`, `"id":"` + generated + `"`} {
		equal(t, "the log holds "+want, strings.Contains(log, want), true)
	}
	for _, secret := range []string{"secret", c.Key, c.id} {
		equal(t, "the log holds "+secret, strings.Contains(log, secret), false)
	}
}
