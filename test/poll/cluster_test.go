package poll_test

import (
	"fmt"
	"log"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandboxd/sandboxd/internal/hub/hubtest"
	"github.com/sandboxd/sandboxd/internal/protocol"
	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

// With this variable the test binary is a NATS server, so that a node is a process that can be killed.
const natsConfigVariable = "POLL_TEST_NATS_CONFIG"

func serveNATS(config string) {
	options, err := server.ProcessConfigFile(config)
	if err != nil {
		log.Fatal(err)
	}
	node, err := server.NewServer(options)
	if err != nil {
		log.Fatal(err)
	}
	node.ConfigureLogger()
	node.Start()
	node.WaitForShutdown()
	os.Exit(0)
}

// startNATS starts a cluster of three, and returns its URLs and its nodes by name.
func startNATS(t *testing.T) (string, map[string]*sandboxtest.Process) {
	self, err := os.Executable()
	hubtest.Must(t, err)
	routes := []string{sandboxtest.FreeAddr(t), sandboxtest.FreeAddr(t), sandboxtest.FreeAddr(t)}
	var urls []string
	nodes := map[string]*sandboxtest.Process{}
	for i, route := range routes {
		name, addr := fmt.Sprint("node", i), sandboxtest.FreeAddr(t)
		cmd := exec.CommandContext(t.Context(), self)
		cmd.Env = []string{natsConfigVariable + "=" + sandboxtest.WriteFile(t, "nats.conf", fmt.Sprintf(`
			server_name: %s
			listen: %q
			jetstream { store_dir: %q, sync_interval: always }
			cluster { name: hub, listen: %q, routes: ["nats://%s"] }`,
			name, addr, t.TempDir(), route, strings.Join(routes, `", "nats://`)))}
		cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
		nodes[name], urls = sandboxtest.Start(t, cmd), append(urls, "nats://"+addr)
		awaitLog(t, nodes[name], "Server is ready")
	}
	return strings.Join(urls, ","), nodes
}

// leader names the node whose loss hurts most: the one that leads the tasks' records.
func leader(t *testing.T, urls string) string {
	conn, err := nats.Connect(urls)
	hubtest.Must(t, err)
	defer conn.Close()
	js, err := jetstream.New(conn)
	hubtest.Must(t, err)
	stream, err := js.Stream(t.Context(), "SANDBOXHUB_TASKS")
	hubtest.Must(t, err)
	if copies := stream.CachedInfo().Config.Replicas; copies != 3 {
		t.Fatalf("the records have %d copies", copies)
	}
	return stream.CachedInfo().Cluster.Leader
}

// insist repeats a request, on one hub after the other, as a submitter would through an outage.
func insist(t *testing.T, hubs []*hub, n int, key, method, path, body string) (answer string) {
	sandboxtest.WaitFor(t, method+" "+path, func() bool {
		n++
		client := hubs[n%len(hubs)].Client
		client.Key = key
		reply, err := client.Try(method, path, body)
		if err == nil && reply.Status >= 300 && reply.Status != http.StatusServiceUnavailable {
			t.Errorf("%s %s: status %d: %s", method, path, reply.Status, reply.Body)
		}
		answer = string(reply.Body)
		return err == nil && reply.Status != http.StatusServiceUnavailable
	})
	return answer
}

// Each run makes up a word, so a log and an artifact agree only if they are of one run.
const clusterCode = `read run </proc/sys/kernel/random/uuid; echo "task $N run $run"; sleep 0.1
	mkdir "$ARTIFACT_DIR/sub"; echo "task $N run $run" >"$ARTIFACT_DIR/sub/proof"`

func TestClusterSurvivesTheLossOfAPollerAHubAndANode(t *testing.T) {
	const tasks, submitters, slots = 300, 12, 3
	urls, nodes := startNATS(t)
	var hubs []*hub
	for range 2 {
		hubs = append(hubs, startHubAt(t, sandboxtest.FreeAddr(t), "--nats", urls, "--lease", "10s"))
	}
	env := sandboxtest.New(t, fmt.Sprint("concurrency: ", slots))
	pollers := []*sandboxtest.Process{
		startPoller(t, env, hubs[0].URL+","+hubs[1].URL, "--tags", "odd,doomed"),
		startPoller(t, env, hubs[0].URL+","+hubs[1].URL, "--tags", "odd"),
		startPoller(t, env, hubs[1].URL+","+hubs[0].URL, "--tags", "odd"),
	}
	// This one is sure to be running when its poller dies.
	doomed, pid := sleeper(t, "")
	doomed.Tags = []string{"doomed"}
	doomedID := hubs[1].startSleeper(doomed, pid)

	// More submitters than slots, each waiting for its task, keep every stage busy at every kill.
	states := make([]protocol.State, tasks)
	numbers := make(chan int)
	var submitting sync.WaitGroup
	for range submitters {
		submitting.Go(func() {
			for n := range numbers {
				states[n] = runThroughFaults(t, hubs, n)
			}
		})
	}
	faults := map[int]func(){
		tasks / 4:     pollers[0].Kill,
		tasks / 2:     hubs[0].process.Kill,
		tasks * 3 / 4: func() { nodes[leader(t, urls)].Kill() },
	}
	for n := range tasks {
		if fault := faults[n]; fault != nil {
			fault()
		}
		numbers <- n
	}
	close(numbers)
	submitting.Wait()

	h := hubs[1]
	lost := h.Final(doomedID)
	if lost.Status != protocol.Failed || !strings.Contains(lost.Error, "lease ran out") || pid() != 0 {
		t.Errorf("the killed poller's task: %+v, process %d", lost, pid())
	}
	// A poller logs each start, whatever the hub has recorded.
	logs := pollers[0].Log() + pollers[1].Log() + pollers[2].Log()
	failures := 1
	for n, state := range states {
		starts := strings.Count(logs, `msg="task started" task=`+state.ID)
		if state.Status == protocol.Failed && state.Error == lost.Error && starts <= 1 {
			failures++
		} else if state.Status != protocol.Success || starts != 1 || state.Attempts != 1 {
			t.Errorf("task %d, after %d starts: %+v", n, starts, state)
		} else {
			checkOutput(t, h, n, state)
		}
	}
	if starts := strings.Count(logs, `msg="task started"`); failures > slots || starts > tasks+1 {
		t.Errorf("%d starts of %d tasks, and %d failures on a poller with %d slots", starts, tasks+1, failures, slots)
	}
}

func runThroughFaults(t *testing.T, hubs []*hub, n int) protocol.State {
	submission := task("bash", clusterCode, fmt.Sprint("N=", n))
	if n%2 == 1 {
		submission.Tags = []string{"odd"}
	}
	state := hubtest.Decode[protocol.State](t, insist(t, hubs, n, fmt.Sprint("task ", n), "POST", "/v1/tasks", hubtest.Encode(t, submission)))
	id := state.ID
	sandboxtest.WaitFor(t, "the end of task "+id, func() bool {
		state = hubtest.Decode[protocol.State](t, insist(t, hubs, n/2, "", "GET", "/v1/tasks/"+id+"?wait=10", ""))
		return state.Status.Final()
	})
	return state
}

func checkOutput(t *testing.T, h *hub, n int, state protocol.State) {
	log, proof := h.Log(state.ID), h.files(state)["sub/proof"]
	if !strings.HasPrefix(proof, fmt.Sprintf("task %d run ", n)) || !strings.HasSuffix(log, proof) || strings.Count(log, " run ") != 1 {
		t.Errorf("task %d: log %q, artifact %q", n, log, proof)
	}
}
