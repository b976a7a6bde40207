package hub

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/labstack/echo/v4"

	"github.com/sandboxd/sandboxd/internal/protocol"
)

const (
	cancelWait = 5 * time.Second
	maxPage    = 1000
)

func (h *Hub) getTask(c echo.Context) error {
	wait, err := strconv.ParseFloat(cmp.Or(c.QueryParam("wait"), "0"), 64)
	if err != nil || wait < 0 || math.IsNaN(wait) {
		return refuse(http.StatusBadRequest, "wait must be a number of seconds, not %.40q", c.QueryParam("wait"))
	}
	return h.replyWhenFinal(c, min(protocol.Seconds(wait).Duration(), maxWait))
}

func (h *Hub) replyWhenFinal(c echo.Context, limit time.Duration) error {
	r, err := h.watch(c.Request().Context(), c.Param("id"), false, limit, func(r *record) (bool, error) { return r.Status.Final(), nil })
	if err != nil {
		return err
	}
	return c.JSON(http.StatusOK, r.State)
}

// cancel leaves a running task for its poller to end, so that the log is whole.
func (h *Hub) cancel(c echo.Context) error {
	_, err := h.update(c.Request().Context(), c.Param("id"), nil, func(r *record) error {
		r.cancel(now())
		return nil
	})
	if err != nil {
		return err
	}
	return h.replyWhenFinal(c, cancelWait)
}

func (h *Hub) listTasks(c echo.Context) error {
	status := protocol.Status(c.QueryParam("status"))
	if status != "" && status != protocol.Pending && status != protocol.Running && !status.Final() {
		return refuse(http.StatusBadRequest, "status must be pending, running, success, failed or canceled, not %.40q", status)
	}
	limit, err := wholeParam(c, "limit", 100)
	if err != nil || limit < 1 || limit > maxPage {
		return refuse(http.StatusBadRequest, "limit must be between 1 and %d", maxPage)
	}
	cursor, err := wholeParam(c, "cursor", math.MaxInt64)
	if err != nil {
		return err
	}
	page, err := h.list(c.Request().Context(), status, uint64(cursor), int(limit))
	if err != nil {
		return err
	}
	return c.JSON(http.StatusOK, page)
}

func (h *Hub) getLog(c echo.Context) error {
	ctx, reply := c.Request().Context(), c.Response()
	skip, err := wholeParam(c, "offset", 0)
	if err != nil {
		return err
	}
	follow, err := strconv.ParseBool(cmp.Or(c.QueryParam("follow"), strconv.FormatBool(c.QueryParams().Has("follow"))))
	if err != nil {
		return refuse(http.StatusBadRequest, "follow must be true or false, not %.40q", c.QueryParam("follow"))
	}
	reply.Header().Set(echo.HeaderContentType, "text/plain; charset=utf-8")
	var name string
	var at position
	// The record is read before the log, so the log of a final task is whole.
	r, err := h.watch(ctx, c.Param("id"), true, math.MaxInt64, func(r *record) (done bool, err error) {
		if name != r.logName() && at.sequence > 0 {
			at, skip = position{}, 0 // a retry's log follows that of the attempt before
		}
		name = r.logName()
		if at, err = h.logs.copyTo(ctx, reply, name, at, skip); err != nil {
			return false, err
		}
		if !reply.Committed {
			reply.WriteHeader(http.StatusOK)
		}
		reply.Flush()
		return !follow || r.Status.Final(), nil
	})
	if err == nil && follow && !r.Status.Final() {
		return errors.New("the hub is stopping")
	}
	return err
}

func (h *Hub) getArtifact(c echo.Context) error {
	ctx, id := c.Request().Context(), c.Param("id")
	r, _, err := h.load(ctx, taskOf(id))
	if errors.Is(err, errNoTask) || err == nil && r.ArtifactID != id {
		return refuse(http.StatusNotFound, "no such artifact: it may be past the hub's retention")
	}
	if err != nil {
		return err
	}
	c.Response().Header().Set(echo.HeaderContentType, "application/x-tar")
	c.Response().Header().Set(echo.HeaderContentLength, strconv.FormatInt(r.UploadBytes, 10))
	end, err := h.tars.copyTo(ctx, c.Response(), id, position{}, 0)
	if err == nil && end.offset != r.UploadBytes {
		return fmt.Errorf("artifact %s has %d of its %d bytes", id, end.offset, r.UploadBytes)
	}
	return err
}

// taskOf returns the task that a lease's or an artifact's id begins with.
func taskOf(id string) string {
	task, _, _ := strings.Cut(id, "-")
	return task
}
