! smarties' Fortran calls, for an application that `surestep serve` trains. MIT licence.
!
! They keep smarties' names. smarties.h defines them, in the C++ file that runs the Engine.
module smarties
  use, intrinsic :: iso_c_binding
  implicit none

  interface
    subroutine smarties_sendInitState( &
        ptr2comm, state, state_dim, agentID) &
        bind(c, name="smarties_sendInitState")
      import
      type(c_ptr), value :: ptr2comm, state
      integer(c_int), value :: state_dim
      integer(c_int), intent(in), optional :: agentID
    end subroutine

    subroutine smarties_sendState( &
        ptr2comm, state, state_dim, reward, agentID) &
        bind(c, name="smarties_sendState")
      import
      type(c_ptr), value :: ptr2comm, state
      integer(c_int), value :: state_dim
      real(c_double), value :: reward
      integer(c_int), intent(in), optional :: agentID
    end subroutine

    subroutine smarties_sendTermState( &
        ptr2comm, state, state_dim, reward, agentID) &
        bind(c, name="smarties_sendTermState")
      import
      type(c_ptr), value :: ptr2comm, state
      integer(c_int), value :: state_dim
      real(c_double), value :: reward
      integer(c_int), intent(in), optional :: agentID
    end subroutine

    subroutine smarties_sendLastState( &
        ptr2comm, state, state_dim, reward, agentID) &
        bind(c, name="smarties_sendLastState")
      import
      type(c_ptr), value :: ptr2comm, state
      integer(c_int), value :: state_dim
      real(c_double), value :: reward
      integer(c_int), intent(in), optional :: agentID
    end subroutine

    subroutine smarties_recvAction( &
        ptr2comm, action, action_dim, agentID) &
        bind(c, name="smarties_recvAction")
      import
      type(c_ptr), value :: ptr2comm, action
      integer(c_int), value :: action_dim
      integer(c_int), intent(in), optional :: agentID
    end subroutine

    subroutine smarties_setNumAgents( &
        ptr2comm, num_agents) &
        bind(c, name="smarties_setNumAgents")
      import
      type(c_ptr), value :: ptr2comm
      integer(c_int), value :: num_agents
    end subroutine

    subroutine smarties_setStateActionDims( &
        ptr2comm, state_dim, action_dim, agentID) &
        bind(c, name="smarties_setStateActionDims")
      import
      type(c_ptr), value :: ptr2comm
      integer(c_int), value :: state_dim, action_dim
      integer(c_int), intent(in), optional :: agentID
    end subroutine

    subroutine smarties_setActionScales( &
        ptr2comm, upper_act_bound, lower_act_bound, bounded, action_dim, agentID) &
        bind(c, name="smarties_setActionScales")
      import
      type(c_ptr), value :: ptr2comm, upper_act_bound, lower_act_bound
      logical(c_bool), value :: bounded
      integer(c_int), value :: action_dim
      integer(c_int), intent(in), optional :: agentID
    end subroutine

    subroutine smarties_setActionScalesBounds( &
        ptr2comm, upper_act_bound, lower_act_bound, bounded, action_dim, agentID) &
        bind(c, name="smarties_setActionScalesBounds")
      import
      type(c_ptr), value :: ptr2comm, upper_act_bound, lower_act_bound, bounded
      integer(c_int), value :: action_dim
      integer(c_int), intent(in), optional :: agentID
    end subroutine

    subroutine smarties_setActionOptions( &
        ptr2comm, num_options, agentID) &
        bind(c, name="smarties_setActionOptions")
      import
      type(c_ptr), value :: ptr2comm
      integer(c_int), value :: num_options
      integer(c_int), intent(in), optional :: agentID
    end subroutine

    subroutine smarties_setActionOptionsPerDim( &
        ptr2comm, num_options, action_dim, agentID) &
        bind(c, name="smarties_setActionOptionsPerDim")
      import
      type(c_ptr), value :: ptr2comm, num_options
      integer(c_int), value :: action_dim
      integer(c_int), intent(in), optional :: agentID
    end subroutine

    subroutine smarties_setStateObservable( &
        ptr2comm, b_observable, state_dim, agentID) &
        bind(c, name="smarties_setStateObservable")
      import
      type(c_ptr), value :: ptr2comm, b_observable
      integer(c_int), value :: state_dim
      integer(c_int), intent(in), optional :: agentID
    end subroutine

    subroutine smarties_setStateScales( &
        ptr2comm, upper_state_bound, lower_state_bound, state_dim, agentID) &
        bind(c, name="smarties_setStateScales")
      import
      type(c_ptr), value :: ptr2comm, upper_state_bound, lower_state_bound
      integer(c_int), value :: state_dim
      integer(c_int), intent(in), optional :: agentID
    end subroutine

    subroutine smarties_setIsPartiallyObservable( &
        ptr2comm, agentID) &
        bind(c, name="smarties_setIsPartiallyObservable")
      import
      type(c_ptr), value :: ptr2comm
      integer(c_int), intent(in), optional :: agentID
    end subroutine

    subroutine smarties_finalizeProblemDescription( &
        ptr2comm) &
        bind(c, name="smarties_finalizeProblemDescription")
      import
      type(c_ptr), value :: ptr2comm
    end subroutine

    subroutine smarties_envHasDistributedAgents( &
        ptr2comm) &
        bind(c, name="smarties_envHasDistributedAgents")
      import
      type(c_ptr), value :: ptr2comm
    end subroutine

    subroutine smarties_agentsDefineDifferentMDP( &
        ptr2comm) &
        bind(c, name="smarties_agentsDefineDifferentMDP")
      import
      type(c_ptr), value :: ptr2comm
    end subroutine

    subroutine smarties_disableDataTrackingForAgents( &
        ptr2comm, agentStart, agentEnd) &
        bind(c, name="smarties_disableDataTrackingForAgents")
      import
      type(c_ptr), value :: ptr2comm
      integer(c_int), value :: agentStart, agentEnd
    end subroutine

    subroutine smarties_setPreprocessingConv2d( &
        ptr2comm, input_width, input_height, input_features, kernels_num, filters_size, stride, agentID) &
        bind(c, name="smarties_setPreprocessingConv2d")
      import
      type(c_ptr), value :: ptr2comm
      integer(c_int), value :: input_width, input_height, input_features, kernels_num, filters_size, stride
      integer(c_int), intent(in), optional :: agentID
    end subroutine

    subroutine smarties_setNumAppendedPastObservations( &
        ptr2comm, n_appended, agentID) &
        bind(c, name="smarties_setNumAppendedPastObservations")
      import
      type(c_ptr), value :: ptr2comm
      integer(c_int), value :: n_appended
      integer(c_int), intent(in), optional :: agentID
    end subroutine

    subroutine smarties_getUniformRandom( &
        ptr2comm, range_begin, range_end, sampled) &
        bind(c, name="smarties_getUniformRandom")
      import
      type(c_ptr), value :: ptr2comm
      real(c_double), intent(in), optional :: range_begin, range_end
      real(c_double), intent(out) :: sampled(*)
    end subroutine

    subroutine smarties_getNormalRandom( &
        ptr2comm, mean, stdev, sampled) &
        bind(c, name="smarties_getNormalRandom")
      import
      type(c_ptr), value :: ptr2comm
      real(c_double), intent(in), optional :: mean, stdev
      real(c_double), intent(out) :: sampled(*)
    end subroutine
  end interface
end module
